-- Moves the upload in KEYS[2] into KEYS[1], or with ARGV[1] = 'merge' ORs it in.
local KEY, UPLOAD = KEYS[1], KEYS[2]

-- An upload that was evicted has been recreated by SETRANGE, without a TTL.
if redis.call('PTTL', UPLOAD) < 0 then
  return 'lost'
end
local kind = redis.call('TYPE', KEY).ok
if kind ~= 'string' and kind ~= 'none' then
  return kind
end
if ARGV[1] == 'merge' and kind == 'string' then
  -- BITOP drops the deadline.
  local left = redis.call('PTTL', KEY)
  or_into(KEY, UPLOAD)
  if left >= 0 then
    redis.call('PEXPIRE', KEY, string.format('%.0f', math.max(left, 1)))
  end
else
  redis.call('RENAME', UPLOAD, KEY)
  redis.call('PERSIST', KEY)
end
return 'done'
