-- ORs the image in KEYS[2] into the shard. ARGV[4] is the filter's deadline. With
-- ARGV[5] the caller holds all of the shard's bits, and so may rewrite a damaged one.
local IMAGE, deadline, repairing = KEYS[2], ARGV[4], ARGV[5] == '1'
if redis.call('STRLEN', IMAGE) ~= length then
  return 'noimage'
end
local stored = stored_header()
if not repairing and not reaches(stored) then
  redis.call('DEL', IMAGE)
  return 'damaged'
end
if not stored then
  redis.call('RENAME', IMAGE, SHARD)
  expire_at(deadline)
  return 'done'
end

-- BITOP ORs the headers too, and drops the deadline. The shard's own is newer
-- than the caller's if an Expire has come between; an ACL may keep us from reading it.
local left = redis.pcall('PTTL', SHARD)
or_into(SHARD, IMAGE)
raise_marks(stored, repairing and redis.call('BITCOUNT', SHARD, '64', '-1'))
if type(left) ~= 'number' then
  expire_at(deadline)
elseif left >= 0 then
  redis.call('PEXPIRE', SHARD, decimal(math.max(left, 1)))
end
return 'done'
