// Package protocol makes every decision about a filter in Redis, and does no
// I/O. It imports no Redis client, reads no clock and draws no random number:
// the same events at the same times give the same actions. docs/protocol.md
// explains the protocol.
//
//   - [State], [Meta] and [Entry] are what Redis holds.
//   - An [Edit] turns one State into the next.
//   - [Replica] is the state machine of a process that keeps a copy.
package protocol
