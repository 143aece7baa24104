-- Takes a lease for ARGV[3] milliseconds, renews it, or gives it up. A renewal
-- never takes it: one that arrives late would undo the release.
local action, owner, millis = unpack(ARGV)
local holder = redis.pcall('GET', KEYS[1])
if holder ~= owner and (type(holder) == 'string' or action ~= 'take') then
  -- A lease that was taken while Redis's clock was ahead would last for that much longer.
  local left, LONGEST = redis.pcall('PTTL', KEYS[1]), 10000
  if type(left) == 'number' and left > 2 * LONGEST then
    redis.pcall('PEXPIRE', KEYS[1], tostring(LONGEST))
  end
  return 0
end
if action == 'release' then
  redis.call('DEL', KEYS[1])
else
  redis.call('SET', KEYS[1], owner, 'PX', millis)
end
return 1
