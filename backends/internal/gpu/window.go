package gpu

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"lccl/backends"
)

// NewWindow implements [backends.Windower].
func (c *communicator) NewWindow(ctx context.Context, spec backends.WindowSpec) (window backends.Window, err error) {
	s, err := c.await(ctx, 0, c.buildFirst)
	if err == nil && !hasWindows(s) && c.second != nil {
		s, err = c.await(ctx, 1, c.buildSecond)
	}
	if err != nil {
		return nil, err
	}
	if !hasWindows(s) {
		return nil, unsupportedf("the %s backend has no windows", s.provider.Name())
	}
	c.mu.Lock()
	c.windows++
	name := fmt.Sprintf("device %q, window %d", c.label, c.windows)
	c.mu.Unlock()

	ctx, stop := c.whileWell(ctx, timeLeft(ctx))
	defer stop()
	host, err := c.gather(ctx, name, everyone(c.host))
	if err != nil {
		return nil, c.fail(err)
	}
	defer func() { _ = host.Close() }() // ours never fails
	// The ranks agree first, since they must all connect the second engine, or none.
	if err = agreeOn(ctx, host, spec); err == nil && spec.Memory.DType() != 0 && !mayOwn(s, nil) {
		s, err = c.await(ctx, 1, c.buildSecond)
	}
	if err == nil {
		err = s.use(func(e Engine) (err error) {
			window, err = e.(Windower).NewWindow(ctx, host, spec)
			return err
		})
	}
	if err != nil && !errors.Is(err, backends.ErrUnsupported) {
		return nil, c.fail(err)
	}
	return window, err
}

func hasWindows(s *slot) bool {
	_, has := s.peek().(Windower)
	return has
}

// mayOwn reports whether a window can be of s's making. Nil stands for any of registered memory.
func mayOwn(s *slot, w backends.Window) bool {
	if heap, only := s.peek().(HeapWindower); only {
		return heap.Owns(w)
	}
	return hasWindows(s)
}

func agreeOn(ctx context.Context, host Host, spec backends.WindowSpec) error {
	how := "allocates"
	if spec.Memory.DType() != 0 {
		how = "registers"
	}
	all, err := Share(ctx, host, fmt.Sprintf("%s a window of %d %v with %d signals", how, spec.Count, spec.DType, spec.Signals))
	if odd := slices.IndexFunc(all, func(other string) bool { return other != all[0] }); odd >= 0 {
		return backends.Faultf(backends.ErrMismatch, []int{0, odd}, "rank %d %s, but rank 0 %s", odd, all[odd], all[0])
	}
	return err
}
