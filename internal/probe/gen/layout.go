package main

// These repeat package probe, where a test pins them.

// Offsets in a Group, which is the start of a View.
const (
	groupSeed       = 0
	groupTables     = 16
	groupTableCount = 24

	viewLinesAVX2           = 56
	viewLinesAVX512         = 64
	viewLineCount           = 72
	viewFixedLength         = 80
	viewVariableLengthLimit = 88
	viewUsesAssembly        = 96
	viewXXH3DigestBytes     = 97
	viewSeeded              = 104
	viewOneLineWriters      = 408
	viewTop                 = 416
)

// Indexes in the seededState of XXH3, and the lengths that its kernels hash.
const (
	stateFlip4To8   = 16
	stateFlipFirst  = 17
	stateFlipLast   = 18
	stateSeed       = 19
	stateMidSecret  = 20
	stateLastSecret = 34

	minXXH3Length = 4
	maxXXH3Length = 240
)

// Offsets in a Table, its writer lock and its counter.
const (
	tableLines              = 0
	tableLineCount          = 8
	tableShards             = 24
	tableShardLines         = 28
	tableProbes             = 30
	tableUnusedWordPatterns = 32
	tableCounted            = 40
	tableWriters            = 48
	tableSize               = 56

	lockState    = 64
	counterPlan  = 72
	counterAdded = 128
)

// Parts of the writer lock's state, and of the counter's plan.
const (
	exclusiveHolder = 1
	atomicMode      = 256
	sealed          = 512

	planCorrectionShift = 9
)

// Values of KeyType. That of an array is its size.
const (
	bytesKey  = 1
	word64Key = 2
	int32Key  = 3
	uint32Key = 4
)

const (
	kernelsAVX512  = 2
	digestSize     = 16
	golden         = 0x9e3779b97f4a7c15
	maxKernelKey   = 4096
	maxKeysPerCall = 64
	cachedLines    = 8192
	// uncachedLines is a table too large for the last cache: 16 MiB.
	uncachedLines = 1 << 18
	// declined is the result of a kernel that has done nothing.
	declined = -1
)

const digestSlice = "[]struct{ Lo, Hi uint64 }"
