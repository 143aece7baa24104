-- Adds keys to a member's filter; docs/formats.md has its layout.
-- ARGV: the header, the descriptors of every layer that the filter may come to
-- have, the TTL, the number of keys, and for each layer the spots of all keys.
-- Returns 1 or 0 for each key as it was new or not, then why it stopped early.
local KEY, header, plan, ttl, keys = KEYS[1], ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local HEADER, DESCRIPTOR, SPOT, FIRST_SPOTS = 16, 16, 12, 5

-- Some servers pass a round number such as 1e8 to a command in exponent form.
local function decimal(n)
  return string.format('%d', n)
end

-- Reads a little-endian number of 32 bits.
local function number_at(bytes, at)
  local a, b, c, d = string.byte(bytes, at, at + 3)
  return a + 256 * (b + 256 * (c + 256 * d))
end

local function room_in(descriptor)
  local room = number_at(descriptor, 13)
  return room < 2 ^ 31 and room or room - 2 ^ 32
end

local length = redis.call('STRLEN', KEY)
local count = 0
if length > 0 or redis.call('EXISTS', KEY) == 1 then
  local stored = redis.call('GETRANGE', KEY, '0', '15')
  if #stored < HEADER or string.sub(stored, 1, HEADER - 1) ~= string.sub(header, 1, HEADER - 1) then
    return ':other'
  end
  count = string.byte(stored, HEADER)
end

local layers, size = {}, HEADER
local function next_layer()
  local descriptor = string.sub(plan, #layers * DESCRIPTOR + 1, (#layers + 1) * DESCRIPTOR)
  if descriptor == '' then
    return nil
  end
  local shards, lines, probes = number_at(descriptor, 1), number_at(descriptor, 5) % 65536, string.byte(descriptor, 7)
  local layer = {descriptor = descriptor, at = size, probes = probes, room = room_in(descriptor), spots = ARGV[FIRST_SPOTS + #layers]}
  size = size + DESCRIPTOR + shards * lines * 64
  table.insert(layers, layer)
  return layer
end

for _ = 1, count do
  local layer = next_layer()
  local stored = layer and redis.call('GETRANGE', KEY, decimal(layer.at), decimal(layer.at + DESCRIPTOR - 1))
  if not layer or size > length or string.sub(stored, 1, 12) ~= string.sub(layer.descriptor, 1, 12) then
    return ':other'
  end
  layer.room = room_in(stored)
end
if count > 0 and size ~= length or count == 0 and length > 0 then
  return ':other'
end

local WEIGHTS, byte_at = {1, 2, 4, 8, 16, 32, 64, 128}, string.byte

-- Returns the offsets of the key's bits that the layer lacks.
local function missing(layer, key)
  local offsets = {}
  for probe = 0, layer.probes - 1 do
    local at = (key * layer.probes + probe) * SPOT + 1
    local start = layer.at + DESCRIPTOR + 64 * number_at(layer.spots, at)
    local line = redis.call('GETRANGE', KEY, decimal(start), decimal(start + 63))
    for word = 0, 7 do
      local position = byte_at(layer.spots, at + 4 + word)
      local shift = position % 8
      local byte, weight = 8 * word + (position - shift) / 8, WEIGHTS[shift + 1]
      if position < 64 and byte_at(line, byte + 1) % (2 * weight) < weight then
        offsets[#offsets + 1] = 8 * (start + byte) + 7 - shift
      end
    end
  end
  return offsets
end

local function save_room(layer)
  local bytes = {}
  for i = 1, 4 do
    bytes[i] = math.floor(layer.room / 256 ^ (i - 1)) % 256
  end
  redis.call('SETRANGE', KEY, decimal(layer.at + 12), string.char(unpack(bytes)))
end

local function grow()
  local layer = next_layer()
  if layer then
    redis.call('SETRANGE', KEY, decimal(size - 1), '\0')
    redis.call('SETRANGE', KEY, decimal(layer.at), layer.descriptor)
    redis.call('SETRANGE', KEY, '0', string.sub(header, 1, HEADER - 1) .. string.char(#layers))
  end
  if layer and #layers > 1 then
    save_room(layers[#layers - 1])
    -- Redis doubles a string that grows. This copy has its exact size.
    redis.call('SET', KEY, redis.call('GET', KEY), 'KEEPTTL')
  end
  return layer
end

local answers, stop, top = {}, '', layers[#layers]
for key = 0, keys - 1 do
  local lacked
  for _, layer in ipairs(layers) do
    lacked = missing(layer, key)
    if #lacked == 0 then
      break
    end
  end
  if not lacked or #lacked > 0 and top.room <= 0 then
    if not grow() then
      stop = 'full'
      break
    end
    top = layers[#layers]
    lacked = missing(top, key)
  end
  for _, offset in ipairs(lacked) do
    top.room = top.room - 1 + set_bit(KEY, decimal(offset), '1')
  end
  table.insert(answers, #lacked > 0 and '1' or '0')
end
save_room(top)
if ttl ~= '0' then
  redis.call('PEXPIRE', KEY, ttl)
end
return table.concat(answers) .. ':' .. stop
