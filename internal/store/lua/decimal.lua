-- A number reaches a command only through this: some servers would pass 1e8 in
-- exponent form. Stamps are microseconds, which a double holds exactly.
local function decimal(n)
  return string.format('%.0f', n)
end
