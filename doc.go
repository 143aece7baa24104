// Package bloomsync is a Bloom filter that many goroutines, and with Redis many
// processes, can share while each answers locally in nanoseconds.
//
//   - [Filter] lives in memory. It can be written to a file, and saved to and
//     loaded from Redis with [Save], [Replace] and [Load].
//   - [Shared], from [Open] or [OpenFrom], is a live replica of a filter in Redis.
//   - [Remote], from [OpenRemote], asks Redis on every call and keeps no copy.
//   - [Guard] puts a Shared in front of a database, and [Shared.Once] in front of work.
//
// A filter grows past its capacity and keeps its false positive rate. Missing or
// damaged data in Redis is never read as "no": a Test that returns an error
// returns true with it. Stock Redis 6.2 or Valkey is enough.
//
// The manual is in the docs folder of the repository.
package bloomsync
