-- Sets a field of a hash that must expire, and returns 1 if the field is new.
local field, digests, deadline = unpack(ARGV)
local new = redis.call('HSET', KEYS[1], field, digests)
redis.call('PEXPIREAT', KEYS[1], deadline)
return new
