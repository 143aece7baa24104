-- Creates an empty shard at full length: one that grew would take more memory.
if redis.call('EXISTS', SHARD) == 0 then
  redis.call('SETRANGE', SHARD, decimal(length - 1), '\0')
  redis.call('SETRANGE', SHARD, '0', wanted)
  expire_at(ARGV[4])
end
return 'done'
