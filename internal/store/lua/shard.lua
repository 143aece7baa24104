-- KEYS[1] is a shard. ARGV[1] is the header that it must reach, ARGV[2] the
-- header to raise it to, and ARGV[3] its length. docs/formats.md has the layout.
local SHARD, needed, wanted, length = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3])
local THROUGH, MERGED, COUNT = 33, 41, 49

local function number_at(header, first, last)
  local n = 0
  for i = last, first, -1 do
    n = n * 256 + string.byte(header, i)
  end
  return n
end

-- Returns the larger of the numbers that two headers have at one place, as bytes.
local function larger(a, b, first, last)
  local x, y = string.sub(a, first, last), string.sub(b, first, last)
  return (x == y or number_at(a, first, last) > number_at(b, first, last)) and x or y
end

local function larger_stamps(a, b)
  return larger(a, b, THROUGH, MERGED - 1) .. larger(a, b, MERGED, COUNT - 1)
end

-- Returns nil unless the key holds this very shard at full length.
local function stored_header()
  if redis.pcall('STRLEN', SHARD) ~= length then
    return nil
  end
  local header = redis.call('GETRANGE', SHARD, '0', '63')
  return string.sub(header, 1, THROUGH - 1) == string.sub(needed, 1, THROUGH - 1) and header or nil
end

local function reaches(stored)
  local marks = stored and string.sub(stored, THROUGH, COUNT - 1)
  return marks and (marks == string.sub(needed, THROUGH, COUNT - 1) or larger_stamps(stored, needed) == marks)
end

-- Writes the marks and all that follows them. count, if given, is the exact number of set bits.
local function raise_marks(stored, count)
  local bits = larger(stored, wanted, COUNT, COUNT + 3)
  if count then
    bits = string.char(count % 256, math.floor(count / 256) % 256, math.floor(count / 65536), 0)
  end
  redis.call('SETRANGE', SHARD, '32', larger_stamps(stored, wanted) .. bits .. string.sub(stored, COUNT + 4))
end

local function expire_at(deadline)
  if deadline == '0' then
    redis.call('PERSIST', SHARD)
  else
    redis.call('PEXPIREAT', SHARD, deadline)
  end
end
