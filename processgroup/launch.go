package processgroup

import "lccl/backends"

// OnStream returns r for buffers from [backends.DeviceMemory], on the GPU with that
// ordinal. The operation runs on stream, after what that already has. [Group.Start]
// returns once it is there, and its Work completes once the GPU has run it.
//
// A group orders and numbers these collectives apart from those on the host.
// Messages between two ranks run one after another, unless they are in a [Batch].
// The first operation waits for the ranks that it involves, to connect them.
func (r Request) OnStream(ordinal int, stream backends.Stream) Request {
	return r.OnStreamWith(ordinal, stream, LaunchOptions{})
}

// LaunchOptions are for a framework that puts operations on streams. The zero value is valid.
// Each field is as in [backends.Launch].
type LaunchOptions struct {
	// Deterministic must be the same on all ranks, for a reduction of floats.
	Deterministic bool
	Allocate      func(size int) (address uintptr, err error)
	Failing       func(err error)
	Captured      *bool
}

// OnStreamWith is [Request.OnStream] with options.
func (r Request) OnStreamWith(ordinal int, stream backends.Stream, o LaunchOptions) Request {
	launch := &backends.Launch{
		Stream: stream, Deterministic: o.Deterministic, Allocate: o.Allocate, Failing: o.Failing, Captured: o.Captured,
	}
	if r.op.Launch != nil {
		launch.Messages = r.op.Launch.Messages
	}
	r.op.Launch, r.onStream, r.ordinal = launch, true, ordinal
	return r
}

// Batch runs sends and receives side by side, so that no order of them can deadlock. It
// needs [Request.OnStream]; messages on the host are like that anyway. Both ends of a message
// must use a batch, or neither. If it is the group's first operation on a GPU, all ranks must have one.
func Batch(messages ...Request) Request {
	r := Request{op: backends.Op{Kind: backends.Batch, Peer: AnySource, Launch: new(backends.Launch)}}
	for _, m := range messages {
		r.op.Launch.Messages = append(r.op.Launch.Messages, m.op)
		if m.op.Kind != backends.Send && m.op.Kind != backends.Recv {
			r.err = invalidf("a batch has only sends and receives, not %v", m.op.Kind)
		}
	}
	return r
}
