-- KEYS[1] is the meta hash and KEYS[2] the log.
local META, LOG, KNOWN_FORMATS = KEYS[1], KEYS[2], {['1'] = true, ['2'] = true}

local function stamp_of(position)
  return tonumber(string.match(position or '', '^(%d+)%-%d+$') or '')
end

local function read_meta()
  local fields = redis.pcall('HMGET', META, 'format', 'version', 'head', 'written', 'state', 'scans', 'remembered')
  local entries = redis.pcall('XLEN', LOG)
  local has_log = type(entries) == 'number' and entries > 0
  local m = {format = fields[1] or '', version = fields[2], head = fields[3], written = tonumber(fields[4] or ''), state = fields[5] or '',
    scans = fields[6] or '', remembered = fields[7] or ''}
  if m.format ~= '' and not KNOWN_FORMATS[m.format] then
    m.health = 'future'
  elseif m.format ~= '' and stamp_of(m.version) and stamp_of(m.head) and m.written then
    m.health = has_log and 'sound' or 'nolog'
    return m
  elseif has_log or redis.call('EXISTS', META) == 1 then
    m.health = 'nometa'
  else
    m.health = 'absent'
  end
  m.version, m.written = '0-0', 0
  m.head = has_log and redis.call('XREVRANGE', LOG, '+', '-', 'COUNT', '1')[1][1] or '0-0'
  return m
end

local function string_at(key)
  local value = redis.pcall('GET', key)
  return type(value) == 'string' and value or ''
end

local function reply(m, verdict)
  return {m.format, m.version, m.head, decimal(m.written), m.state, m.scans, m.health, verdict}
end

-- An entry takes its writer's stamp, or the next after the last entry's if that is later.
local function next_stamp(m, stamp)
  return decimal(math.max(tonumber(stamp), stamp_of(m.head) + 1))
end

-- A user who may not publish still gets by: replicas also poll.
local function ring(channel, position)
  redis.pcall('PUBLISH', channel, position)
end
