package ipcmem

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/backends/internal/housekeeping"
	"lccl/internal/cuda"
)

// A Region is some memory of each rank, as one rank's device sees it.
type Region struct {
	device                *cuda.Device
	allocated, registered []cuda.Pointer // by rank

	own     *block
	held    []*block       // of the other ranks in this process
	imports []cuda.Pointer // from those in others
	// parting is where ranks in different processes meet, once each has unmapped the others.
	parting gpu.Host
}

// A header is what a rank tells the others.
type header struct {
	Process, Nonce        string
	Allocated, Registered export
	Objection             string
}

// An export is memory at Pointer in its owner's process, which is Offset bytes into the allocation that has Handle.
type export struct {
	Pointer cuda.Pointer
	Offset  int
	Handle  []byte
}

// Register returns a region in which each rank has size bytes of zeros, aligned to 256, and also maps memory that
// each already has, if any. All ranks of host, which are those of s, call it. Either all get [backends.ErrUnsupported], or none.
func Register(ctx context.Context, host gpu.Host, s *gpu.Setup, size int, memory gpu.Span) (*Region, error) {
	if far := slices.IndexFunc(s.Peers, func(p gpu.Peer) bool { return p.Host != s.Peers[0].Host }); far >= 0 {
		return nil, refusal(far, "is on another host than rank 0")
	}
	r := &Region{device: s.Device}
	if err := r.connect(ctx, host, size, memory); err != nil {
		if r.parting != nil && !errors.Is(err, backends.ErrUnsupported) {
			r.parting.Abort(err) // some rank may never come to it
		}
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		r.Release(ctx)
		return nil, err
	}
	return r, nil
}

func refusal(rank int, why string) error {
	return backends.Faultf(backends.ErrUnsupported, []int{rank}, "the ranks cannot share GPU memory: rank %d %s", rank, why)
}

func (r *Region) connect(ctx context.Context, host gpu.Host, size int, memory gpu.Span) error {
	mine := header{Process: process(), Nonce: rand.Text()}
	if err := r.device.Do(func() error { return r.offer(ctx, &mine, size, memory) }); err != nil {
		mine.Objection = fmt.Sprintf("%.300s", err)
	}
	headers, err := gpu.Share(ctx, host, mine)
	if err != nil {
		return err
	}
	if rank := slices.IndexFunc(headers, func(c header) bool { return c.Objection != "" }); rank >= 0 {
		return refusal(rank, headers[rank].Objection)
	}
	if slices.ContainsFunc(headers, func(c header) bool { return c.Process != mine.Process }) {
		if r.parting, err = gpu.Subgroup(ctx, host, "mapped memory "+headers[0].Nonce, nil); err != nil {
			return err
		}
	}
	rank, objection, err := gpu.FirstObjection(ctx, host, r.device.Do(func() error {
		for rank, c := range headers {
			if err := r.accept(c, rank == host.Rank()); err != nil {
				return fmt.Errorf("cannot map that of rank %d: %w", rank, err)
			}
		}
		return nil
	}))
	if rank >= 0 {
		return refusal(rank, objection)
	}
	return err
}

// offer allocates this rank's memory, and fills in its header.
func (r *Region) offer(ctx context.Context, c *header, size int, memory gpu.Span) (err error) {
	if memory.Size > 0 {
		if c.Registered, err = exportOf(memory); err != nil {
			return fmt.Errorf("has a buffer that is not from cudaMalloc (torch's are not, with expandable_segments or cudaMallocAsync): %w", err)
		}
	}
	if r.own, err = newBlock(r.device, size); err != nil {
		return fmt.Errorf("cannot allocate %d bytes: %w", size, err)
	}
	if err := housekeeping.Run(ctx, r.device, func(s cuda.Stream) error { return s.Zero(r.own.base, size) }); err != nil {
		return fmt.Errorf("cannot clear its memory: %w", err)
	}
	if c.Allocated, err = exportOf(gpu.Span{Pointer: r.own.base, Size: size}); err != nil {
		return fmt.Errorf("cannot export its memory: %w", err)
	}
	return nil
}

func exportOf(memory gpu.Span) (export, error) {
	base, size, err := cuda.Block(memory.Pointer)
	if err != nil {
		return export{}, err
	}
	offset := int(memory.Pointer - base)
	if memory.Size > size-offset {
		return export{}, errors.New("it runs past the end of its allocation")
	}
	handle, err := cuda.Export(base)
	return export{memory.Pointer, offset, handle[:]}, err
}

// accept maps the next rank's memory.
func (r *Region) accept(c header, isOwn bool) (err error) {
	allocated, registered := c.Allocated.Pointer, c.Registered.Pointer
	switch {
	case isOwn:
	case c.Process == process():
		err = r.borrow(allocated)
	default:
		if allocated, err = r.open(c.Allocated); err == nil && registered != 0 {
			registered, err = r.open(c.Registered)
		}
	}
	r.allocated, r.registered = append(r.allocated, allocated), append(r.registered, registered)
	return err
}

func (r *Region) borrow(base cuda.Pointer) error {
	b := hold(base)
	if b == nil {
		return errors.New("it has been freed")
	}
	if r.held = append(r.held, b); b.device == r.device {
		return nil
	}
	return cuda.EnablePeer(b.device)
}

func (r *Region) open(e export) (cuda.Pointer, error) {
	var handle cuda.IPCHandle
	copy(handle[:], e.Handle)
	base, err := cuda.Import(handle)
	if err != nil {
		return 0, err
	}
	r.imports = append(r.imports, base)
	return base.Add(e.Offset), nil
}

// At returns the memory that was allocated for rank.
func (r *Region) At(rank int) cuda.Pointer { return r.allocated[rank] }

// Registered returns the memory that rank gave to [Register].
func (r *Region) Registered(rank int) cuda.Pointer { return r.registered[rank] }

// Release unmaps the others' memory once the device's work has ended, and frees this rank's
// once the others have done so too, or one has died. What is left when ctx ends is done
// in the background. It is called once.
func (r *Region) Release(ctx context.Context) {
	housekeeping.Dispose(ctx, r.device, func() {
		for _, base := range r.imports {
			_ = cuda.Unimport(base) // it fails only once the context has
		}
		for _, b := range r.held {
			b.drop()
		}
		if r.parting != nil {
			r.part()
		}
		if r.own != nil {
			r.own.drop()
		}
	})
}

// part has no deadline: a rank may keep its views for as long as it likes.
func (r *Region) part() {
	execution, err := r.parting.Start(&backends.Op{Kind: backends.Barrier, Unattended: true})
	for done := err != nil; !done; {
		done, _ = execution.Advance(time.Hour)
	}
	_ = r.parting.Close() // ours never fails
}
