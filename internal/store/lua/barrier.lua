-- Makes a write for WAIT to wait on, if the position in ARGV[1] is still in the
-- log. Redis replicates in order, so a replica that has the write has that entry.
local position, nonce = unpack(ARGV)
if redis.call('HGET', KEYS[1], 'head') ~= position and #redis.call('XRANGE', KEYS[2], position, position) == 0 then
  return 0
end
redis.call('HSET', KEYS[1], 'barrier', nonce)
return 1
