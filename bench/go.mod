module github.com/bloomsync/bloomsync/bench

go 1.27.0

replace github.com/bloomsync/bloomsync => ../

require (
	github.com/bits-and-blooms/bloom/v3 v3.7.3
	github.com/dgryski/go-metro v0.0.0-20250106013310-edb8663e5e33
	github.com/nalgeon/unsure v0.2.0
	github.com/parquet-go/parquet-go v0.34.2
	github.com/redis/go-redis/v9 v9.24.1
	github.com/bloomsync/bloomsync v0.0.0
	github.com/zeebo/xxh3 v1.2.1
	golang.org/x/sync v0.25.0
	golang.org/x/sys v0.51.0
)

require (
	github.com/bits-and-blooms/bitset v1.30.3 // indirect
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/parquet-go/bitpack v1.1.1 // indirect
	go.uber.org/atomic v1.12.0 // indirect
)
