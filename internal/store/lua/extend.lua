-- Moves a key's deadline to ARGV[1], which is ARGV[2] milliseconds away, unless
-- that would bring it forward. An ACL may keep us from reading the present one.
local left = redis.pcall('PTTL', KEYS[1])
if type(left) ~= 'number' or left >= 0 and left < tonumber(ARGV[2]) then
  redis.call('PEXPIREAT', KEYS[1], ARGV[1])
end
return 'done'
