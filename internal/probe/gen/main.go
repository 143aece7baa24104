// Command gen writes the amd64 kernels of package probe.
package main

import (
	. "github.com/mmcloughlin/avo/build"
)

func main() {
	ConstraintExpr("!purego,!race")

	for _, kind := range []keyKind{bytesKind, integerKind} {
		lookUpKey(kind)
		addKeyExclusively(kind)
		addKey(kind)
	}
	digestKey()
	hashWideKey()
	hashFixedLengthKeys()
	hashXXH3Batch(xxh3Narrow{})
	hashXXH3Batch(xxh3Wide{})
	lookUpDigest()
	addDigest()
	setDigest()
	prefetchDigests("prefetchAsm", PREFETCHT0)
	prefetchDigests("prefetchForWriteAsm", prefetchToWrite)
	addBatchAtomically()
	combineExclusive("orExclusiveAsm", VPOR)
	combineExclusive("andExclusiveAsm", VPAND)
	for _, set := range []instructionSet{avx2, avx512} {
		hashTexts("metro64", set, metro64{})
		hashTexts("metro128", set, metro128{})
		hashIntegers(set)
		testBatch(set)
		addBatchExclusive(set)
	}
	Generate()
}
