package gpu

import "time"

// drainTime bounds the wait for aborted work to leave the device.
const drainTime = 2 * time.Second

// fail ends the execution, and the communicator, and returns the first cause.
func (e *execution) fail(cause error) error {
	cause = e.comm.fail(cause)
	if n, ok := e.comparison.(*notices); ok {
		n.abandon()
	} else {
		abandon(e.comparison)
	}
	e.awaitLaunch()
	e.fillUnsealed()
	e.drain()
	e.launching.pass()
	e.comparing.pass()
	e.release()
	return cause
}

// drain gives back the scratch memory, and waits a while for a failed operation that is running to end.
// A stream that has not reached the operation may be held up by anything, and so may the driver.
func (e *execution) drain() {
	drained, start, end := make(chan struct{}), e.start.hold(), e.end.hold()
	wait := func() {
		defer close(drained)
		defer e.comm.marks.release(start)
		defer e.comm.marks.release(end)
		_ = e.comm.device.Do(func() error { // a context that has failed runs nothing more
			_ = e.flattener.finish()
			for began := time.Now(); end != nil && time.Since(began) < drainTime; time.Sleep(time.Millisecond) {
				begun, _ := start.Reached()
				if ended, err := end.Reached(); !begun || ended || err != nil {
					break
				}
			}
			return nil
		})
	}
	if !e.comm.inBackground(wait) {
		wait()
	}
	select {
	case <-drained:
	case <-time.After(drainTime):
	}
}

// awaitLaunch returns once a [BackgroundLauncher] has put the operation on its stream, or given up.
// Otherwise the kernel could reach the stream after the operation's memory has been freed.
func (e *execution) awaitLaunch() {
	if !e.enqueued || e.end != nil {
		return
	}
	launcher, _ := e.slot.peek().(BackgroundLauncher) // one that has been closed launches nothing
	for began := time.Now(); launcher != nil && launcher.Launching() && time.Since(began) < drainTime; {
		time.Sleep(time.Millisecond)
	}
}

func (e *execution) release() {
	e.comm.marks.release(e.start)
	e.comm.marks.release(e.end)
	e.start, e.end = nil, nil
	e.comm.failureCallbacks.remove(e.callback)
	e.comm.unfinished.Add(-1)
}
