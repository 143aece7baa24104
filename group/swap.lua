-- Replaces a member's filter with ARGV[2], if it is still ARGV[1], which is empty
-- for a missing key. ARGV[3] is the TTL.
local KEY, before, after, ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
if redis.call('GET', KEY) ~= (before ~= '' and before) then
  return 0
end
redis.call('SET', KEY, after, 'KEEPTTL')
if ttl ~= '0' then
  redis.call('PEXPIRE', KEY, ttl)
end
return 1
