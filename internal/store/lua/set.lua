-- Sets the bits at the offsets from ARGV[4] on, and raises the shard's marks.
local stored = stored_header()
if not reaches(stored) then
  return 'damaged'
end
local offsets = ARGV
for i = 4, #offsets do
  set_bit(SHARD, offsets[i], '1')
end
raise_marks(stored)
return 'done'
