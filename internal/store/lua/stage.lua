-- Lists a layer as being uploaded or, with no shard count, renews the listing. A record
-- is "shards:until"; until is 1 once the layer is committed, and 0 while it is swept.
local LAYERS = KEYS[1]
local id, shards, upload_ends, deadline = unpack(ARGV)

local record = redis.pcall('HGET', LAYERS, id)
if type(record) == 'table' then
  redis.call('DEL', LAYERS) -- it has another type, and holds nothing that readers need
  record = false
end
if record and string.find(record, ':[01]$') or not record and shards == '' then
  return 0 -- this call has come late
end
local existed = redis.call('EXISTS', LAYERS) == 1
redis.call('HSET', LAYERS, id, (record and string.match(record, '^%d+') or shards) .. ':' .. upload_ends)
if not existed and deadline ~= '0' then
  redis.call('PEXPIREAT', LAYERS, deadline)
end
return 1
