# REDIS_SERVER=/path/to/valkey-server runs everything on another server binary.
REDIS_SERVER ?= redis-server
export BLOOMSYNC_REDIS_SERVER = $(REDIS_SERVER)

MODULES = . bloomprom bloomotel examples/guardedhttp bench internal/probe/gen
TESTED_MODULES = bloomprom bloomotel examples/guardedhttp
# The integration tests take longest, so they start first.
TESTED_PACKAGES = ./test/... ./...
# Most tests wait on their servers, so more of them run than there are cores. The timeout is for a busy machine.
# `make lint` runs vet.
TEST = go test -vet off -parallel 24 -timeout 30m
RACE_TEST = go test -vet off -race -parallel 16 -timeout 30m
LINT_VERSION = v2.16.0
FUZZ_TIME ?= 10m
FAULTS ?= 250
SEED ?= 1
KINDS ?= Schedules Tables
FIRST ?= 1000000
SCHEDULES ?= 100000
ROUNDS ?= 3

.PHONY: test test-all test-both clients redis lint generated cross sim mutants chaos guard fuzz rates

test: redis
	$(TEST) -short $(TESTED_PACKAGES)

# The race detector turns the assembly off and shrinks workloads, so everything also runs without it.
test-all: redis
	$(TEST) $(TESTED_PACKAGES)
	$(RACE_TEST) -short $(TESTED_PACKAGES)
	$(TEST) -short -tags purego ./internal/probe ./internal/layer
	for module in $(TESTED_MODULES); do (cd $$module && $(RACE_TEST) ./...) || exit 1; done

# The two must not run at the same time, even under make -j.
test-both:
	$(MAKE) -j1 test test-all

# With another copy of redis-py: ALL_CLIENTS=1 PYTHON=... go test ./cmd/bloomsync -run OtherLanguages
clients: redis
	@scripts/need /usr/lib/python3/dist-packages/redis python3-redis
	npm install --prefix cmd/bloomsync/testdata --no-package-lock
	ALL_CLIENTS=1 PYTHON=/usr/bin/python3 scripts/run-tests TestServeWithClientsOfOtherLanguages ./cmd/bloomsync -count 1 -v

redis:
	@[ "$(REDIS_SERVER)" != redis-server ] || scripts/need redis-server redis-server redis

# The linter compiles sooner without inlining. In one workspace, the modules' common dependencies are analysed once.
LINT = $(or $(shell command -v golangci-lint),go run -gcflags='all=-l -dwarf=false' -gcflags=std=-dwarf=false github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION))
PACKAGES = $(MODULES:%=./%/...)
lint:
	dir=$$(mktemp -d) && trap 'rm -r "$$dir"' EXIT && export GOWORK="$$dir/go.work" && \
		go work init $(MODULES:%="$$PWD/%") && nice go vet $(PACKAGES) && nice -n 19 $(LINT) run $(PACKAGES)

# The first line of the assembly names the command that wrote it.
generated:
	go run -C internal/probe/gen . -pkg probe | tail -n +2 | { tail -n +2 internal/probe/kernel_amd64.s | diff - /dev/fd/3; } 3<&0

# The kernels and the golden files on arm64, on 32 bits and on a big-endian machine. It needs
# an amd64 host, which runs 386 itself: Go does not start under qemu-i386.
CROSS_TESTS = TestAgainstAList TestAlgebraOfDifferentSizes TestAnswersAreThoseOfBFExists TestGoldenFiles \
	TestEveryKeyType TestAKeyIsTheSameInEveryTypeOfItsKind TestAHugeSizeInATinyFileAllocatesLittle \
	TestHashKernelsMatchLibraries FuzzHashKernelsMatchLibraries TestKernelsAgree FuzzKernelsAgree TestOrAndKernelsAgree \
	TestIntegerKernelsAgree TestHashKernels_ArraysEqualTheirBytes TestPackRoundTrip TestHashKernels_ReadOnlyPagesOfKey \
	TestHashKernels_LongKeys TestHashKernels_LongKeyIsHashedInGo TestHashKernels_ResumeAfterLongKey \
	TestTable_ConcurrentWritersLoseNoBits TestTable_WritersWaitForExclusiveHolder TestSeal_AppliesToBlockedWriters \
	TestGolden_Version1RedisKeys TestErrors_SameCauseSameErrorInEveryPackage TestClient_RedisReplicaIsRejectedInEveryPackage \
	TestStartMirroring_WithConcurrentWriters TestStartMirroring_FailureDoesNotBlockWriters \
	TestRemote_WritersBoundLogAndGrowFilter TestGrowth_ManyMirroringWritersKeepRate TestGrowth_DelayedAppendDoesNotOverfillLayer
CROSS = scripts/run-tests '$(CROSS_TESTS)' . ./internal/probe ./bitmap ./redisbloom ./test/integration
cross: redis
	@scripts/need qemu-aarch64 qemu-user
	GOARCH=arm64 $(CROSS) -exec qemu-aarch64
	go test -tags purego -short .
	GOARCH=386 $(CROSS)
	GOARCH=s390x $(CROSS) -exec qemu-s390x

# The simulator uses one thread, so each half of the seeds gets a process.
SIM = scripts/run-tests '$(KINDS:%=Test%)' ./internal/sim -v -count 1 -timeout 3h -schedules $$(($(SCHEDULES) / 2))
sim:
	$(SIM) -first $(FIRST) & other=$$!; $(SIM) -first $$(($(FIRST) + $(SCHEDULES) / 2)); status=$$?; wait $$other && exit $$status

mutants:
	scripts/run-tests TestMutantsAreNoticed ./internal/sim -v -count 1 -timeout 1h -mutants

chaos: redis
	go run ./internal/chaos -seed $(SEED) -faults $(FAULTS) -topology sentinel
	go run ./internal/chaos -seed $(SEED) -faults $(FAULTS) -topology cluster
	go run ./internal/chaos -seed $(SEED) -faults $(FAULTS) -topology sentinel -mirror
	go run ./internal/chaos -seed $(SEED) -faults $(FAULTS) -topology cluster -mirror

# Debian keeps PostgreSQL's programs off the PATH.
guard: redis
	@command -v initdb >/dev/null || scripts/need pg_ctlcluster postgresql
	scripts/run-tests TestSoak -C examples/guardedhttp -v -count 1 -timeout 1h -rounds $(ROUNDS)

fuzz:
	for package in $$(go list ./...); do for target in $$(go test -list '^Fuzz' $$package | grep '^Fuzz'); do \
		go test -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZ_TIME) -fuzzminimizetime 2s $$package || exit 1; done; done

rates:
	scripts/run-tests TestMeasuredRate -timeout 2h -v . -soak
