package processgroup

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"math"
	"sync"

	"lccl/backends"
	"lccl/internal/poll"
	"lccl/store"
)

// NewStore is a collective that returns an empty store, which rank 0 serves by
// messages. It is for survivors whose old store has gone: it opens no port, admits
// only the group's ranks, and lasts until the group fails or rank 0 closes it.
func (g *Group) NewStore(ctx context.Context) (store.Client, error) {
	// In a trace, the server's endless wait would look like a hang.
	channel, err := g.Split(ctx, 0, 0, Options{Name: g.name + "/store", untraced: true})
	if err != nil {
		return nil, err
	}
	s := &groupStore{channel: channel, turn: make(chan struct{}, 1)}
	if g.rank == server {
		s.running.Go(s.serve)
	}
	g.OnFailure(func(err error) { _ = s.end(errors.Unwrap(err)) }) // no one is left to tell
	return s, nil
}

type groupStore struct {
	channel *Group
	turn    chan struct{} // one call at a time, so that answers need no numbers
	running sync.WaitGroup
}

const (
	server = 0
	// A frame's length goes under one of these tags, and its bytes under the next.
	callTag, answerTag = 0, 2
	maxFrame           = 2*store.MaxValueSize + 1<<16
)

// A verb is a method of the store. None waits for a key, so the server is never held up.
type verb int

const (
	setKey verb = iota + 1
	getKey
	checkKey
	addToKey
	compareAndSetKey
	deleteKey
	appendToKey
)

// A frame is a call, or the answer to one.
type frame struct {
	Verb            verb
	Key             string
	Value, Expected []byte
	Number          int64
	Exists          bool
	Refusal         string
}

func (s *groupStore) end(cause error) error {
	_ = s.channel.queue.Fail(cause) // so that Close does not wait for the server's receive
	defer s.running.Wait()
	return s.channel.Close()
}

func (s *groupStore) Close() error {
	return s.end(backends.Faultf(backends.ErrClosed, nil, "this rank has closed the store"))
}

func (s *groupStore) send(p frame, peer, tag int) error {
	var encoded bytes.Buffer
	if err := gob.NewEncoder(&encoded).Encode(p); err != nil {
		return err
	}
	if encoded.Len() > maxFrame {
		return invalidf("a call of %d bytes is over the limit of %d", encoded.Len(), maxFrame)
	}
	if err := s.channel.Do(context.Background(), Send(Slice([]int64{int64(encoded.Len())}), peer, tag)); err != nil {
		return err
	}
	return s.channel.Do(context.Background(), Send(Slice(encoded.Bytes()), peer, tag+1))
}

// receive returns a frame and its sender. From any source, it waits without limit.
func (s *groupStore) receive(peer, tag int) (p frame, from int, err error) {
	length := []int64{0}
	first := Recv(Slice(length), peer, tag)
	if peer == AnySource {
		first.timeout = math.MaxInt64 / 2
	}
	w, err := s.channel.Start(first)
	if err != nil {
		return p, 0, err
	}
	if err := w.Synchronize(); err != nil {
		return p, 0, err
	}
	result, _ := w.Result()
	if from = result.Source; length[0] < 0 || length[0] > maxFrame {
		return p, 0, backends.Faultf(backends.ErrMismatch, []int{from}, "rank %d sent the store %d bytes", from, length[0])
	}
	encoded := make([]byte, length[0])
	if err := s.channel.Do(context.Background(), Recv(Slice(encoded), from, tag+1)); err != nil {
		return p, 0, err
	}
	return p, from, gob.NewDecoder(bytes.NewReader(encoded)).Decode(&p)
}

func (s *groupStore) serve() {
	table := store.NewMemory()
	defer table.Close()
	for {
		call, caller, err := s.receive(AnySource, callTag)
		if err == nil {
			err = s.send(carryOut(table, call), caller, answerTag)
		}
		if err != nil {
			_ = s.channel.queue.Fail(err) // mostly it has failed already, and keeps that cause
			return
		}
	}
}

func carryOut(table store.Store, call frame) (answer frame) {
	var err error
	switch ctx := context.Background(); call.Verb {
	case setKey:
		err = table.Set(ctx, call.Key, call.Value)
	case appendToKey:
		err = store.Append(ctx, table, call.Key, call.Value)
	case addToKey:
		answer.Number, err = table.Add(ctx, call.Key, call.Number)
	case compareAndSetKey:
		answer.Value, answer.Exists, err = table.CompareAndSet(ctx, call.Key, call.Expected, call.Value)
	case deleteKey:
		answer.Exists, err = table.Delete(ctx, call.Key)
	default:
		if answer.Exists, err = table.Check(ctx, call.Key); answer.Exists && call.Verb == getKey {
			answer.Value, err = table.Get(ctx, call.Key)
		}
	}
	if err != nil {
		answer.Refusal = err.Error()
	}
	return answer
}

// call gives up when ctx ends, but the exchange goes on, as one cannot be taken back.
func (s *groupStore) call(ctx context.Context, p frame) (frame, error) {
	var err error
	if ctx.Err() == nil {
		select {
		case s.turn <- struct{}{}:
			answered := make(chan frame, 1)
			go s.exchange(p, answered, &err)
			select {
			case answer := <-answered:
				return answer, err
			case <-ctx.Done():
			}
		case <-ctx.Done():
		}
	}
	return frame{}, gaveUp(ctx, p.Key)
}

func gaveUp(ctx context.Context, key string) error {
	return withCause(ctx, fmt.Errorf("waiting for %.200q: %w", key, context.Cause(ctx)))
}

func (s *groupStore) exchange(p frame, answered chan<- frame, failure *error) {
	defer func() { <-s.turn }()
	var answer frame
	err := s.send(p, server, callTag)
	if err == nil {
		answer, _, err = s.receive(server, answerTag)
	}
	if *failure = err; answer.Refusal != "" {
		*failure = errors.New(answer.Refusal)
	}
	if answer.Exists && answer.Value == nil {
		answer.Value = []byte{}
	}
	answered <- answer
}

// await repeats a call until its key exists.
func (s *groupStore) await(ctx context.Context, p frame) (answer frame, err error) {
	if poll.Until(ctx, func() (bool, error) {
		answer, err = s.call(ctx, p)
		return answer.Exists, err
	}) != nil && err == nil {
		err = gaveUp(ctx, p.Key)
	}
	return answer, err
}

func (s *groupStore) Set(ctx context.Context, key string, value []byte) error {
	_, err := s.call(ctx, frame{Verb: setKey, Key: key, Value: bytes.Clone(value)})
	return err
}

func (s *groupStore) Append(ctx context.Context, key string, value []byte) error {
	_, err := s.call(ctx, frame{Verb: appendToKey, Key: key, Value: bytes.Clone(value)})
	return err
}

func (s *groupStore) Get(ctx context.Context, key string) ([]byte, error) {
	answer, err := s.await(ctx, frame{Verb: getKey, Key: key})
	return answer.Value, err
}

func (s *groupStore) Wait(ctx context.Context, keys ...string) error {
	for _, key := range keys {
		if _, err := s.await(ctx, frame{Verb: checkKey, Key: key}); err != nil {
			return err
		}
	}
	return nil
}

func (s *groupStore) Check(ctx context.Context, keys ...string) (bool, error) {
	for _, key := range keys {
		if answer, err := s.call(ctx, frame{Verb: checkKey, Key: key}); !answer.Exists {
			return false, err
		}
	}
	return true, nil
}

func (s *groupStore) Add(ctx context.Context, key string, delta int64) (int64, error) {
	answer, err := s.call(ctx, frame{Verb: addToKey, Key: key, Number: delta})
	return answer.Number, err
}

func (s *groupStore) CompareAndSet(ctx context.Context, key string, expected, desired []byte) ([]byte, bool, error) {
	answer, err := s.call(ctx, frame{
		Verb: compareAndSetKey, Key: key, Expected: bytes.Clone(expected), Value: bytes.Clone(desired),
	})
	return answer.Value, answer.Exists, err
}

func (s *groupStore) Delete(ctx context.Context, key string) (bool, error) {
	answer, err := s.call(ctx, frame{Verb: deleteKey, Key: key})
	return answer.Exists, err
}
