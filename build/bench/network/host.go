package main

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"

	"golang.org/x/sys/unix"
)

const (
	deviceName = "wire"
	mtu        = 9000 // as in most clusters and clouds
	// deviceQueue is the packets that may wait for the switch to read them.
	deviceQueue = 10000
	maxHosts    = 254
)

// addressOf returns a host's address, in the range that RFC 2544 sets aside for benchmarks.
func addressOf(host int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, 0, byte(host + 1)}) }

// A host is the descriptors of a network namespace and of its TUN device.
type host struct{ namespace, device int }

func newHost(address netip.Addr) (host, error) {
	h := host{-1, -1}
	err := onOwnThread(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("cannot make a network namespace: %w", err)
		}
		if h.namespace, err = unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
			return fmt.Errorf("cannot open the network namespace: %w", err)
		}
		if h.device, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err != nil {
			return fmt.Errorf("cannot open /dev/net/tun: %w", err)
		}
		return h.configure(address)
	})
	if err != nil {
		h.close()
	}
	return h, err
}

// configure runs in the host's namespace.
func (h host) configure(address netip.Addr) error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("cannot make a socket: %w", err)
	}
	defer unix.Close(socket)

	set := func(fd int, device string, request uint, value any) error {
		r, err := unix.NewIfreq(device)
		if err != nil {
			return err
		}
		switch value := value.(type) {
		case uint16:
			r.SetUint16(value)
		case uint32:
			r.SetUint32(value)
		case []byte:
			err = r.SetInet4Addr(value)
		}
		return errors.Join(err, unix.IoctlIfreq(fd, request, r))
	}
	err = errors.Join(
		set(h.device, deviceName, unix.TUNSETIFF, uint16(unix.IFF_TUN|unix.IFF_NO_PI|unix.IFF_VNET_HDR)),
		unix.IoctlSetInt(h.device, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4),
		set(socket, deviceName, unix.SIOCSIFMTU, uint32(mtu)),
		set(socket, deviceName, unix.SIOCSIFTXQLEN, uint32(deviceQueue)),
		set(socket, deviceName, unix.SIOCSIFADDR, address.AsSlice()),
		set(socket, deviceName, unix.SIOCSIFNETMASK, []byte{255, 255, 255, 0}),
		set(socket, deviceName, unix.SIOCSIFFLAGS, uint16(unix.IFF_UP)),
		set(socket, "lo", unix.SIOCSIFFLAGS, uint16(unix.IFF_UP)),
	)
	if err != nil {
		return fmt.Errorf("cannot set up the TUN device: %w", err)
	}
	return nil
}

// run calls body in the host's namespace. The sockets and processes that it makes stay there.
func (h host) run(body func() error) error {
	return onOwnThread(func() error {
		if err := unix.Setns(h.namespace, unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("cannot enter a network namespace: %w", err)
		}
		return body()
	})
}

func (h host) close() {
	_ = unix.Close(h.device)
	_ = unix.Close(h.namespace)
}

// onOwnThread calls body on a thread that Go never uses again, so that body may change it.
func onOwnThread(body func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		result <- body()
	}()
	return <-result
}
