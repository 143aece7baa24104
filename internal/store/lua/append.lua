-- Appends digests to the log, if the writer's picture of the filter is current.
-- Under maxmemory Redis refuses the first write, so nothing is left half done.
local version, limit, stamp, token, layer, tag, digests, channel, half_bytes, recent_from, recent_until = unpack(ARGV)
local RECENT, OLDER, ENTRY_OVERHEAD, RECENT_OVERHEAD = KEYS[3], KEYS[4], 128, 20

local m = read_meta()
if m.health ~= 'sound' or m.version ~= version or m.written + #digests > tonumber(limit) then
  return reply(m, 'refused')
end

local prev = m.head
stamp = next_stamp(m, stamp)
m.head, m.written = stamp .. '-' .. token, m.written + #digests + ENTRY_OVERHEAD
redis.call('XADD', LOG, m.head, 'prev', prev, 'layer', layer, 'tag', tag, 'digests', digests)
if half_bytes ~= '0' then
  -- An entry's ID is its stamp and that of the entry before it, so a reader can see a gap.
  local last, bytes = string.match(m.remembered, '^(%d+):(%d+)$')
  bytes = tonumber(bytes or '0') + #digests + RECENT_OVERHEAD
  if bytes > tonumber(half_bytes) then
    redis.call('UNLINK', OLDER)
    redis.pcall('RENAME', RECENT, OLDER)
    bytes = #digests + RECENT_OVERHEAD
  end
  -- Most entries leave the trimming and the expiry to the first of their second.
  local id, same_second = stamp .. '-' .. (last or '0'), last and string.sub(last, 1, -7) == string.sub(stamp, 1, -7)
  if not same_second or type(redis.pcall('XADD', RECENT, 'NOMKSTREAM', id, 'digests', digests)) ~= 'string' then
    if type(redis.pcall('XADD', RECENT, 'MINID', '~', recent_from, id, 'digests', digests)) == 'string' then
      redis.call('PEXPIREAT', RECENT, recent_until)
    else
      redis.call('UNLINK', RECENT) -- it has another type, or a later stamp from a lost log
    end
  end
  m.remembered = stamp .. ':' .. decimal(bytes)
end
redis.call('HSET', META, 'head', m.head, 'written', decimal(m.written), 'remembered', m.remembered)
ring(channel, m.head)
return reply(m, 'after ' .. prev)
