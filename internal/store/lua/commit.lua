-- Swaps the state, if it is still the version that the caller has read.
-- KEYS[3] lists the layers, KEYS[4] records an early deadline, and the last two hold
-- the recent keys. After the named arguments come the IDs of the uploads that the
-- state needs, and then the ID and shard count of each retired layer.
local version, head, anchor, token, stamp, state, log_action, trim_below, deadline, expiry_until, channel,
  recent_action, recent_until, expiry_read, format, uploads = unpack(ARGV, 1, 16)
local LAYERS, EXPIRY, FIRST_UPLOAD, AT_COMMIT = KEYS[3], KEYS[4], 17, ':9007199254740991'
local first_retired = FIRST_UPLOAD + uploads

local m = read_meta()
-- A deadline that stands is not set again: that would undo miniredis's FastForward.
local stands = m.health == 'sound' and string.find(m.state, '"deadline":' .. deadline .. '[,}]')
local recent = m.version ~= '0-0' and redis.call('HGET', META, 'recent') or ''
if string.find(recent, token, 1, true) then
  return reply(m, 'done') -- go-redis has repeated the call after a lost reply
end
if m.health == 'future' or m.version ~= version or (head ~= '' and m.head ~= head) or (m.health ~= 'sound' and log_action == '') then
  return reply(m, 'refused')
end
-- A missing filter has no version, so only the record shows that it has come back and expired since the read.
if m.version == '0-0' and string_at(EXPIRY) ~= expiry_read then
  return reply(m, 'refused')
end
if anchor ~= '' and anchor ~= m.head and #redis.call('XRANGE', LOG, anchor, anchor) == 0 then
  return reply(m, 'unanchored')
end
for i = FIRST_UPLOAD, first_retired - 1 do
  local record = redis.pcall('HGET', LAYERS, ARGV[i])
  if type(record) ~= 'string' or string.find(record, ':0$') then
    return reply(m, 'swept')
  end
end

stamp = next_stamp(m, stamp)
local position = stamp .. '-' .. token
m.state = string.gsub(state, AT_COMMIT, ':' .. stamp)
if log_action == 'restart' or log_action == 'delete' then
  redis.call('UNLINK', LOG) -- also lets the writes below pass maxmemory
end
if log_action ~= 'delete' then
  redis.call('XADD', LOG, position, 'prev', m.head, 'state', m.state)
end
if trim_below ~= '' then
  redis.call('XTRIM', LOG, 'MINID', trim_below)
end
if m.version == '0-0' then
  redis.call('DEL', META)
end
m.version, m.head, m.format, m.health, m.scans = position, position, format, 'sound', ''
if recent_action == 'forget' then
  redis.call('UNLINK', KEYS[5], KEYS[6])
  m.remembered = ''
elseif recent_action == 'gap' then
  m.remembered = stamp .. ':' .. (string.match(m.remembered, ':(%d+)$') or '0') -- no entry has this stamp
end
if recent_until ~= '0' then
  redis.call('PEXPIREAT', KEYS[5], recent_until)
  redis.call('PEXPIREAT', KEYS[6], recent_until)
end
redis.call('HSET', META, 'format', format, 'version', position, 'head', position, 'written', decimal(m.written),
  'state', m.state, 'remembered', m.remembered, 'recent', string.sub(token .. ' ' .. recent, 1, 320))
redis.call('HDEL', META, 'scans') -- the state has it now
for i = FIRST_UPLOAD, first_retired - 1 do
  redis.call('HSET', LAYERS, ARGV[i], string.match(redis.call('HGET', LAYERS, ARGV[i]), '^%d*') .. ':1')
end
for i = first_retired, #ARGV, 2 do
  redis.pcall('HSET', LAYERS, ARGV[i], ARGV[i + 1] .. ':0')
end
if expiry_until == '0' then
  redis.call('DEL', EXPIRY)
elseif expiry_until ~= '' then
  redis.call('SET', EXPIRY, stamp .. ':' .. deadline, 'PXAT', expiry_until)
end
for _, key in ipairs({META, LOG, LAYERS}) do
  local left = stands and redis.pcall('PTTL', key)
  if deadline == '0' then
    redis.call('PERSIST', key)
  elseif type(left) ~= 'number' or left < 0 then
    redis.call('PEXPIREAT', key, deadline)
  end
end
ring(channel, position)
return reply(m, 'done')
