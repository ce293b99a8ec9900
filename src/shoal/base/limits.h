// Every size limit and time-out of the core.
#pragma once

#include <chrono>
#include <cstddef>

namespace shoal::limits {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kGiB = 1024 * kMiB;

// Memory

// A payload up to this size travels inside its frame; a larger one goes to the arena.
inline constexpr std::size_t kInlineBytes = 32 * kKiB;
// A smaller array is copied out of its payload, so that keeping it does not pin the rest.
inline constexpr std::size_t kSmallestView = 64 * kKiB;
// Garbage collection is put off while a longer pickle is read, or more results.
inline constexpr std::size_t kManyObjectsBytes = 16 * kKiB;
inline constexpr std::size_t kManyResults = 16;
// Once a process's arrays pin this much, or this many payloads, it gets copies instead of views.
inline constexpr std::size_t kPinnedBytes = 2 * kGiB;
inline constexpr std::size_t kPinnedPayloads = 8192;
// Each process's share of the arena file's address space. The file is sparse.
inline constexpr std::size_t kRegionBytes = 1024 * kGiB;
// The arena is mapped in windows of this size, and this many unused ones stay mapped.
inline constexpr std::size_t kWindowBytes = 256 * kMiB;
inline constexpr std::size_t kCachedWindows = 256;
// Copy-on-write mappings that nobody wrote to stay mapped too: this many, of this size each and in all.
inline constexpr std::size_t kKeptMaps = 64;
inline constexpr std::size_t kSmallestKeptMap = kMiB;
inline constexpr std::size_t kKeptMapBytes = kGiB;
// Freed pages are kept for reuse, until a request misses a cache this large or they sit unused.
inline constexpr std::size_t kCachedBytes = 512 * kMiB;
inline constexpr std::chrono::seconds kCacheLifetime{60};
// A request for this many fresh bytes is first compared with the memory that is left.
inline constexpr std::size_t kCheckedAllocation = 64 * kMiB;
// A copy of this size bypasses the cache, and may use a second thread.
inline constexpr std::size_t kBulkCopy = 4 * kMiB;

// Links

inline constexpr std::size_t kRingBytes = 128 * kKiB;
inline constexpr std::size_t kFrameBytes = 2 * kGiB;
// A call's input with this many results reaches a host's workers as one manifest.
inline constexpr std::size_t kManifestParts = 4;
// The share of a frame that other calls' results may take.
inline constexpr std::size_t kInputBytes = 512 * kMiB;

// Between hosts

// A blob is fetched in whole blocks, and in parts of at most the second size.
inline constexpr std::size_t kFetchBlock = 64 * kKiB;
inline constexpr std::size_t kFetchBytes = kMiB;
// How many connections for blobs a host keeps besides those of the tree.
inline constexpr std::size_t kBulkPeers = 256;
// This many hosts read a result straight from its host, and further ones through the tree.
inline constexpr std::size_t kDirectReaders = 16;
// How far a host fetches ahead of what a child has taken.
inline constexpr std::size_t kForwardingBytes = 8 * kMiB;
// A blob that one child asked for is kept for the others this long, or until this much more has come.
inline constexpr std::chrono::seconds kMirrorLinger{2};
inline constexpr std::size_t kLingeringBytes = 256 * kMiB;
// How long a rank's result waits for those of the same call's other ranks on its host.
inline constexpr std::chrono::milliseconds kReplyGathering{1};
// And how long it waits at a host on its way for those of all the hosts below that one.
inline constexpr std::chrono::milliseconds kSubtreeGathering{100};
inline constexpr std::size_t kGatheredCalls = 1U << 16U;
// A packet between a host and its parent is sent once it is this large.
inline constexpr std::size_t kBatchBytes = 256 * kKiB;
// How much the driver and a host may keep for each other before the other confirms it unasked.
inline constexpr std::size_t kUnconfirmedBytes = 64 * kKiB;
// Lines for the console past this are left out while the driver's host does not take them, and workers that
// log figures or episodes wait.
inline constexpr std::size_t kUnforwardedBytes = 16 * kMiB;
// How long status and doctor wait for another host's agent.
inline constexpr std::chrono::milliseconds kHostReport{2500};

// The agents' tree

// What all hosts together may have on its way to the head. Each has an equal window, within these bounds.
inline constexpr std::size_t kBytesToHead = 16 * kMiB;
inline constexpr std::size_t kSmallestWindow = 16 * kKiB;
inline constexpr std::size_t kLargestWindow = kMiB;
// What nobody waits for is gathered at each host on the way, for this long or up to this size.
inline constexpr std::chrono::milliseconds kParcelGathering{50};
inline constexpr std::size_t kGatheredBytes = 256 * kKiB;
// So many hosts report their state unasked in each second, in turns.
inline constexpr unsigned kReportsPerSecond = 32;
// The hosts of a deep tree share so many lines a second for the console.
inline constexpr double kLinesToHead = 20'000;
// A host sends its records in pieces of this size. Past the second it keeps no more back.
inline constexpr std::size_t kRecordPiece = 64 * kKiB;
inline constexpr std::size_t kKeptRecordBytes = 256 * kMiB;
// How much of a kept file's end is sent unasked: at a death or the run's end, after a line on stderr, and at
// its host's turn. After so many of the second kind, a host sends one for each turn.
inline constexpr std::size_t kLastWords = 8 * kKiB;
inline constexpr std::size_t kStderrTail = 2 * kKiB;
inline constexpr std::size_t kRoutineTail = kKiB;
inline constexpr double kStderrTails = 8;
// For how long a file that was fetched counts as having a reader.
inline constexpr std::chrono::seconds kFollowing{10};
// A large state.json is rewritten so seldom that it takes this much a second, or after a death the second.
inline constexpr std::size_t kStateBytes = 2 * kMiB;
inline constexpr std::size_t kUrgentStateBytes = 16 * kMiB;

// Weights

// A sender has a ring for each layout of receivers. The rings shrink so that no process uses more than this,
// unless it has over a thousand peers.
inline constexpr std::size_t kStagingBytes = 64 * kMiB;
inline constexpr std::size_t kLargestRing = 4 * kMiB;
inline constexpr std::size_t kSmallestRing = 64 * kKiB;
inline constexpr std::size_t kSegmentsPerRing = 8;
// A host forwards a segment only once it has all of it, so each host of a chain adds one's time on the way.
inline constexpr std::size_t kForwardedSegment = 256 * kKiB;
inline constexpr std::size_t kWeightPeers = 10'240;
// What a sender may say about the tensors that it lends.
inline constexpr std::size_t kNoteBytes = 64 * kMiB;
// How many elements of a shard are compared between its replicas, and what all of a sender's digests may
// take.
inline constexpr std::size_t kSampledElements = 32;
inline constexpr std::size_t kSampleBytes = 16 * kMiB;
// How many elements a push checks between each pair of ends. The most apply while an end's come to no more
// than the total.
inline constexpr std::size_t kFewestChecked = 4;
inline constexpr std::size_t kMostChecked = 256;
inline constexpr std::size_t kCheckedInAll = 4096;
// A full comparison casts this much at a time, which stays in the cache.
inline constexpr std::size_t kChecksumBytes = 256 * kKiB;
// Replicas split a piece into shares no smaller than this.
inline constexpr std::size_t kSmallestShare = kMiB;
// More threads join a copy once it has moved this much.
inline constexpr std::size_t kThreadedCopy = 2 * kMiB;
inline constexpr std::size_t kOverlapRuns = 1 << 22;
// How often a push that waits looks for dead peers.
inline constexpr std::chrono::milliseconds kPeerCheck{20};
// A receiver tells a sender on another host each time that it has read one of these parts of a ring.
inline constexpr std::size_t kRingQuarters = 4;
// How much a connection sends or receives before the others are served.
inline constexpr std::size_t kIoBudget = kMiB;
// An idle connection is probed this many times in the silence that makes a host lost. It is lost only once
// that many probes in a row are ignored, which is looked at this often.
inline constexpr int kProbesPerSilence = 5;
inline constexpr std::chrono::seconds kSlowestProbe{60};
inline constexpr int kIgnoredProbes = 2;
inline constexpr std::chrono::milliseconds kSilenceCheck{250};
// How long an end that is done, or is closed, waits for the kernel to take what it still has to send.
inline constexpr std::chrono::seconds kLastSend{1};

// Unfinished calls

// A caller waits once its unfinished calls hold this much. Small calls have room of their own.
inline constexpr std::size_t kQueuedSmallBytes = 256 * kMiB;
inline constexpr std::size_t kQueuedLargeBytes = 4 * kGiB;
inline constexpr std::size_t kBookkeepingPerRank = 512;
// How many items a generator may be ahead of its reader.
inline constexpr std::size_t kStreamWindow = 16;

// Pools and queues

// How often the sequencer looks at calls that wait. A pool takes back a call that its member has not started
// after two looks, and ends a member that still runs a cancelled plain method after as many.
inline constexpr std::chrono::milliseconds kTick{100};
inline constexpr std::uint64_t kPatientTicks = 2;
// How long an async method has to end, once its deadline has cancelled it.
inline constexpr std::chrono::seconds kCancelGrace{3};
// For a queue with no such limit of its own, since each item takes a page at the least.
inline constexpr std::uint64_t kQueueItems = 1U << 20U;

// Waiting

inline constexpr std::chrono::microseconds kSpin{50};
// A wait inside Shoal that the user did not ask for says so after this long.
inline constexpr std::chrono::seconds kQuietWait{10};
// How often a native wait looks for a signal that did not interrupt it, and how often an idle worker does.
inline constexpr std::chrono::milliseconds kSignalCheck{250};
inline constexpr std::chrono::seconds kIdleSignalCheck{5};
inline constexpr std::chrono::seconds kBlockedLoopWarning{5};
inline constexpr std::chrono::seconds kHousekeeping{1};
// How long a rank's error waits for news of a peer that is seen to be dying.
inline constexpr std::chrono::seconds kDyingPeer{1};
// How long it waits in any case, so that ranks that fail alike are named together.
inline constexpr std::chrono::milliseconds kAlikeErrors{50};
// How many different later failures of one call are printed.
inline constexpr std::size_t kConsequences = 3;

// Starting

// How much of a failed build's output is shown, and how long a fork server has to answer.
inline constexpr std::size_t kSetupOutputBytes = 4 * kKiB;
inline constexpr std::chrono::seconds kForkWait{10};

// Stopping

// How many unread errors keep their text for the run's end, and how many unfinished calls are named there.
inline constexpr std::size_t kDescribedErrors = 1024;
inline constexpr std::size_t kNamedCalls = 4;
// From a stop to SIGKILL. A shutdown hook has the run's grace period instead.
inline constexpr std::chrono::seconds kStopGrace{3};
// How long an interrupted worker has to reach its shutdown hook.
inline constexpr std::chrono::seconds kInterruptGrace{1};
// A worker's SIGTERM is part of a preemption if the agent gets one within this time. Otherwise it kills.
inline constexpr std::chrono::milliseconds kPreemptionSpread{250};

// Output

// Messages past this are dropped while nobody reads stderr.
inline constexpr std::size_t kUnprintedBytes = 16 * kMiB;
// The same for workers' lines, and how long the end of a run waits for them to be read.
inline constexpr std::size_t kUnshownBytes = 4 * kMiB;
inline constexpr std::chrono::seconds kLastOutput{2};
inline constexpr std::size_t kLogFileBytes = 4 * kMiB;
// A longer line is broken.
inline constexpr std::size_t kLineBytes = 64 * kKiB;
// How long the console gathers repeats, lines that it left out, and a progress bar's changes into one line.
inline constexpr std::chrono::seconds kConsoleSummary{2};
// The console takes this many lines of a mesh at once, and then this many a second.
inline constexpr double kConsoleBurst = 2000;
inline constexpr double kConsoleRate = 100;

// Recorder

inline constexpr std::size_t kRecorderEvents = 4096;
inline constexpr std::size_t kRecordFileBytes = 4 * kMiB;
// How many methods and spans a process keeps totals for.
inline constexpr std::size_t kRecordedTopics = 256;
// How many of its open calls and spans a process shows.
inline constexpr std::size_t kShownOpenEvents = 64;
// While a call is open, the state is saved this often though nothing changes, so that a hang is on record.
inline constexpr std::chrono::seconds kBusySave{5};
// A shorter wait is counted, but gets no event.
inline constexpr std::chrono::microseconds kRecordedWait{200};
// The use of a host is noted this many times in a stretch as long as the run so far, and at least this often.
inline constexpr int kUsageSamples = 100;
inline constexpr std::chrono::seconds kSlowestUsage{60};
inline constexpr std::chrono::seconds kGpuSample{2};
// Another host's clock is compared this many times before its first worker starts, and then this often. It is
// taken to drift by one part in so many.
inline constexpr int kFirstClockChecks = 4;
inline constexpr std::chrono::seconds kClockCheck{5};
inline constexpr int kClockDrift = 10'000;
// Past this many, the oldest ended workers are forgotten, with their files.
inline constexpr std::size_t kEndedWorkers = 1024;
// The hosts of a deep tree share this many instead, but each keeps as many as it has had at once.
inline constexpr std::size_t kEndedWorkersInAll = 4096;

// Diagnosis

// A death's report shows this much of stderr, out of the lines that are searched for a cause.
inline constexpr std::size_t kShownStderrLines = 8;
inline constexpr std::size_t kKeptStderrLines = 64;
inline constexpr std::size_t kShownLineBytes = 300;
// An out-of-memory kill explains a death for this long, since a large process is slow to exit.
inline constexpr std::chrono::seconds kOomMemory{10};
// How long CPU use is sampled, how long stacks are awaited, and then how long a main thread has to run
// Python.
inline constexpr std::chrono::milliseconds kCpuSample{100};
inline constexpr std::chrono::milliseconds kStackWait{1000};
inline constexpr std::chrono::milliseconds kPythonWait{300};
// How long stacks are awaited from a process that is about to be killed.
inline constexpr std::chrono::milliseconds kLastStackWait{250};
inline constexpr std::chrono::milliseconds kStackPoll{5};
inline constexpr std::size_t kStackFileBytes = 256 * kKiB;
// A survey lists this many of the oldest calls, besides those that are running or awaited.
inline constexpr std::size_t kSurveyedCalls = 64;
// And this many of the workers that have been in a pool, or at one end of a queue.
inline constexpr std::size_t kSurveyedOrigins = 8192;
// A start shows its progress after this long, and then at doubling intervals up to the second.
inline constexpr std::chrono::seconds kSlowStart{5};
inline constexpr std::chrono::seconds kSlowestProgress{60};

}  // namespace shoal::limits
