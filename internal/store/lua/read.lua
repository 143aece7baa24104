-- Reads the meta hash and the log's presence at one moment, and then the strings in KEYS[3] on.
local result = reply(read_meta(), 'read')
for i = 3, #KEYS do
  table.insert(result, string_at(KEYS[i]))
end
return result
