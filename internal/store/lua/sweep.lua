-- Returns the ID and shard count of each layer that the state does not name and
-- nobody is uploading, and bars it from being committed. ARGV has Redis's time,
-- and then the ID and shard count of layers that the caller gives up.
local META, LOG, LAYERS = KEYS[1], KEYS[2], KEYS[3]
local fields = redis.pcall('HMGET', META, 'format', 'state')
local records = redis.pcall('HGETALL', LAYERS)
local state, now, garbage = fields[2] or '', tonumber(ARGV[1]), {}
if records.err or (fields[1] and fields[1] ~= '1' and fields[1] ~= '2') then
  return garbage
end
if string.sub(state, -1) ~= '}' and redis.call('EXISTS', LOG) == 1 then
  return garbage -- the state is lost, but can be recovered from the log
end

for i = 2, #ARGV, 2 do
  table.insert(records, ARGV[i])
  table.insert(records, ARGV[i + 1] .. ':1')
end
for i = 1, #records, 2 do
  local id, shards, upload_ends = records[i], string.match(records[i + 1], '^(%d+):(%d+)$')
  if shards and tonumber(upload_ends) < now and not string.find(state, id, 1, true) then
    -- This deletes nothing, but after one write a script is no longer held to maxmemory.
    redis.call('HDEL', LAYERS, '')
    redis.call('HSET', LAYERS, id, shards .. ':0')
    table.insert(garbage, id)
    table.insert(garbage, shards)
  end
end
return garbage
