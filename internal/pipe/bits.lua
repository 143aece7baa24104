-- Under bitmap-default-roaring, which Redis 8.12 has and can switch on at any time, SETBIT and
-- BITOP turn a string into another type. These two functions leave it a string.
local MAY_CONVERT = (redis.REDIS_VERSION_NUM or 0) >= 0x080900

-- Is SETBIT. offset and bit are strings.
local function set_bit(key, offset, bit)
  if not MAY_CONVERT then
    return redis.call('SETBIT', key, offset, bit)
  end
  local index, weight = string.format('%d', math.floor(offset / 8)), 2 ^ (7 - offset % 8)
  local byte = string.byte(redis.call('GETRANGE', key, index, index)) or 0
  local old = math.floor(byte / weight) % 2
  redis.call('SETRANGE', key, index, string.char(byte + (bit - old) * weight))
  return old
end

-- ORs scratch into key and deletes scratch. It may drop key's TTL.
local function or_into(key, scratch)
  if not MAY_CONVERT then
    redis.call('BITOP', 'OR', key, key, scratch)
  else
    -- Redis converts no write that it does not replicate, so the result is copied with SETRANGE.
    redis.set_repl(redis.REPL_NONE)
    redis.call('BITOP', 'OR', scratch, scratch, key)
    redis.set_repl(redis.REPL_ALL)
    local CHUNK = 1048576
    -- From the end, so that key grows only once.
    for chunk = math.ceil(redis.call('STRLEN', scratch) / CHUNK) - 1, 0, -1 do
      local first, last = string.format('%d', chunk * CHUNK), string.format('%d', (chunk + 1) * CHUNK - 1)
      redis.call('SETRANGE', key, first, redis.call('GETRANGE', scratch, first, last))
    end
  end
  redis.call('UNLINK', scratch)
end
