package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// idleWait is how long the switch may take to notice that its context has ended.
	idleWait = 50 * time.Millisecond
	// readBatch bounds the packets taken from one host before those that are due go out.
	readBatch = 8
	// smallPacket is the size up to which a packet is copied, and does not hold on to a whole buffer.
	smallPacket = 2 << 10
)

// A softSwitch moves packets between hosts, at the times that its fabric says.
type softSwitch struct {
	fabric  *fabric
	hosts   []host
	hostAt  map[[4]byte]int
	started time.Time
	spare   [][]byte
}

// forward is the switch between hosts, until ctx ends.
func forward(ctx context.Context, s shape, hosts []host) error {
	sw := &softSwitch{fabric: newFabric(s, len(hosts)), hosts: hosts, hostAt: map[[4]byte]int{}, started: time.Now()}
	var devices []unix.PollFd
	for i, h := range hosts {
		sw.hostAt[addressOf(i).As4()] = i
		devices = append(devices, unix.PollFd{Fd: int32(h.device), Events: unix.POLLIN})
	}
	// Go's own timers may be a millisecond late, which is a whole round trip.
	return onOwnThread(func() error {
		// A real network does not wait for a busy core. Without these, this one is only less punctual.
		_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), -20)
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(time.Microsecond), 0, 0, 0)
		for ctx.Err() == nil {
			if err := sw.step(devices); err != nil {
				return fmt.Errorf("the switch has failed: %w", err)
			}
		}
		return nil
	})
}

func (sw *softSwitch) now() time.Duration { return time.Since(sw.started) }

func (sw *softSwitch) step(devices []unix.PollFd) error {
	wait := idleWait
	if at, ok := sw.fabric.next(); ok {
		wait = min(max(at-sw.now(), 0), wait)
	}
	timeout := unix.NsecToTimespec(wait.Nanoseconds())
	if _, err := unix.Ppoll(devices, &timeout, nil); err != nil && !errors.Is(err, unix.EINTR) {
		return err
	}
	for from, device := range devices {
		if device.Revents == 0 {
			continue
		}
		if err := sw.receive(from); err != nil {
			return err
		}
	}
	for now := sw.now(); ; {
		p := sw.fabric.arrival(now)
		if p == nil {
			return nil
		}
		if _, err := unix.Write(sw.hosts[p.to].device, p.data); err != nil {
			return err
		}
		if len(p.data) > smallPacket {
			sw.spare = append(sw.spare, p.data[:maxPacketSize])
		}
	}
}

func (sw *softSwitch) receive(from int) error {
	for range readBatch {
		if len(sw.spare) == 0 {
			sw.spare = append(sw.spare, make([]byte, maxPacketSize))
		}
		buffer := sw.spare[len(sw.spare)-1]
		n, err := unix.Read(sw.hosts[from].device, buffer)
		if errors.Is(err, unix.EAGAIN) {
			break
		} else if err != nil {
			return err
		}
		h, isIPv4 := parse(buffer[:n])
		to, known := sw.hostAt[h.destination]
		if !isIPv4 || !known {
			continue
		}
		p := &packet{header: h, data: buffer[:n], from: from, to: to}
		if n > smallPacket {
			sw.spare = sw.spare[:len(sw.spare)-1]
		} else {
			p.data = slices.Clone(p.data)
		}
		sw.fabric.accept(p, sw.now())
	}
	return nil
}
