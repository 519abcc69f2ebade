package backends

import (
	"context"
	"time"

	"lccl/store"
)

// A UniqueID names one clique, and is its members' shared secret. One rank
// creates it and hands it to the others. It is used once.
type UniqueID []byte

// An Incarnation identifies one life of one process. A restarted rank has a new one.
type Incarnation uint64

// A Clique is a set of ranks that are to be connected.
type Clique struct {
	ID UniqueID
	// Incarnations has the process of each rank.
	Incarnations []Incarnation
}

// Config holds the settings of one rank's communicator. The zero value is valid.
type Config struct {
	// Store lets ranks on different hosts find each other. Nil means that all
	// ranks are on one host. It is used only while the communicator is created.
	Store store.Store
	// Getenv reads the LCCL_* settings. Nil means [os.Getenv]. A split keeps its parent's.
	Getenv func(name string) string
	// MaxChannels caps the parallel channels of a backend that has them. Zero is no cap.
	MaxChannels int
	// Device is the ordinal of the rank's GPU, for a [DeviceBackend]. A split keeps its parent's.
	Device int
	// NCCL has fields of ncclConfig_t under PyTorch's names, such as "max_ctas": "8". A [DeviceBackend]
	// honours each or refuses to connect.
	NCCL map[string]string
}

// A LocalRank is a rank that lives in this process.
type LocalRank struct {
	Rank   int
	Config Config
}

// NoColor is the Color of a rank that takes part in a [Split] but joins no new communicator.
const NoColor = -1

// A Split is one local rank's share of a split. The ranks of Parent that give
// the same Color form a new communicator, ordered by Key, then by old rank.
type Split struct {
	Parent     Communicator
	Color, Key int
	Config     Config
}

// Collectives is a backend. Its methods may be called from any goroutine.
type Collectives interface {
	// NewUniqueID returns the id for a new clique.
	NewUniqueID() (UniqueID, error)

	// NewCommunicators returns a communicator for each of ranks, once every rank
	// of the clique has been asked for, here or elsewhere. If ctx ends first, the
	// error names the ranks that did not come.
	NewCommunicators(ctx context.Context, clique Clique, ranks []LocalRank) ([]Communicator, error)

	// SplitCommunicators returns a communicator for each split, nil for NoColor,
	// without using a store. It is a collective of the parent: every rank calls
	// it, with no other collective running, and if it fails the parent has failed.
	// The new communicators do not depend on their parents afterwards.
	SplitCommunicators(ctx context.Context, splits []Split) ([]Communicator, error)

	// OnDestroy arranges for f to run exactly once, when Destroy is called, or at
	// once if it has been. Communicators are still valid while f runs.
	OnDestroy(f func())

	// Destroy runs the OnDestroy callbacks. No communicator can be created afterwards.
	Destroy()
}

// A Communicator is one rank's connection to a clique.
//
// It runs one collective at a time: the next may start once [Execution.Advance]
// has reported the end of the last. Sends and receives may be started from any
// goroutine at any time, and any number may be unfinished.
//
// Any failure is final, and reaches every rank: from then on all operations
// report the first cause, but for a [Recv] whose message has arrived, which may still succeed.
type Communicator interface {
	Rank() int
	Size() int

	// Start begins op without waiting for any rank. The backend owns op and its
	// buffers until the Execution ends.
	Start(op *Op) (Execution, error)

	// Abort fails the communicator with cause, unless it has failed already, and
	// wakes every Advance. It may be called at any time, even after Close.
	//
	// A cause that is [ErrClosed] means that this rank is leaving in good order,
	// and fails only those peers that go on to need it.
	Abort(cause error)

	// Err returns the first cause of failure, or nil. It may be called at any time.
	Err() error

	// Close leaves the clique and frees everything. No Start or Advance may be
	// running, and any that follows fails. A second Close does nothing.
	Close() error
}

// A Flusher is a Communicator whose finished operations may leave data on their way,
// which would be lost if the process, or its host, ended at once.
type Flusher interface {
	// Flush returns an Execution that ends once the peers have what finished operations sent
	// them. It waits for no call of a peer's program, and not for a peer that has died or left.
	// It comes before a rank leaves in good order, and may be given up at any time.
	//
	// An error means that a peer which has not left may lack something. The communicator has
	// then failed, and the error wraps the cause. One that has failed can still be flushed.
	Flush() Execution
}

// A Shrinker is a Communicator whose ranks can go on after some are lost.
type Shrinker interface {
	// Shrink fails the communicator, if it has not failed, and connects the ranks
	// that call Shrink, without a store. All of them get the same new clique, or an
	// error, whoever dies meanwhile. Operations may be running, and Close may be called.
	//
	// It does not wait for ranks that are proved to have died or left, or are excluded. It waits
	// for any other for about patience, or until a call to it fails. Those that came must outnumber
	// those others, or equal them and have the lowest rank. After an error it may be called again.
	Shrink(ctx context.Context, excluded []int, patience time.Duration) (Shrunk, error)
}

// Shrunk is one rank's share of the clique that Shrink made.
type Shrunk struct {
	Communicator Communicator
	// Members has the old number of each rank, ascending.
	Members []int
	// Name is the same on all the ranks, and in no other clique.
	Name string
}

// An Execution is a started operation. It runs on the goroutine that calls
// Advance, which may be a different one each time, but only one at a time.
type Execution interface {
	// Advance works on the operation until it ends, or for about patience. With a
	// patience of zero it does a little of what needs no waiting.
	//
	// An error comes with done set. Once done, the backend has stopped touching
	// the buffers, and the Execution must not be used again.
	Advance(patience time.Duration) (done bool, err error)

	// Awaited says whom an unfinished operation is waiting for: their ranks, and
	// in words, such as "rank 2 (last reached all_reduce #40)".
	Awaited() (ranks []int, description string)
}
