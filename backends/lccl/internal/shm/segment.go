package shm

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/internal/descriptors"
)

// A segment is this process's mapping of the shared file. All of the process's
// ranks use the same one, because closing any descriptor of a file drops every
// lock that the process has on it, and locks are our sign of life.
type segment struct {
	layout
	name   string
	memory []byte
	fd     int
	// residents is the set of ranks that have attached in this process.
	residents atomic.Uint64

	// Guarded by segments.
	users  int
	spares []int // further descriptors of the file, kept open for the reason above
}

var segments = struct {
	sync.Mutex
	byName map[string]*segment
}{byName: map[string]*segment{}}

// findSegment returns a new reference to the segment called name, or nil if this process has none.
func findSegment(name string) *segment {
	segments.Lock()
	defer segments.Unlock()
	s := segments.byName[name]
	if s != nil {
		s.users++
	}
	return s
}

func createSegment(name string, g Geometry) (*segment, error) {
	l := g.layout()
	fd, err := createFile(l.size)
	if err != nil {
		return nil, err
	}
	if err := allocate(fd, 0, l.slots); err != nil {
		closeDescriptor(fd)
		return nil, systemError("sizing shared memory", err)
	}
	return adoptSegment(name, g, fd)
}

// createFile returns an anonymous file, which has no memory yet.
func createFile(size int) (fd int, err error) {
	if fd, err = unix.MemfdCreate("lccl", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING); err != nil {
		return 0, systemError("creating shared memory", err)
	}
	descriptors.Opened(fd)
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		// Unable to shrink, the file can never turn a peer's access into SIGBUS.
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW)
	}
	if err != nil {
		closeDescriptor(fd)
		return 0, systemError("sizing shared memory", err)
	}
	return fd, nil
}

// adoptSegment returns a reference to the segment in fd, which it takes over.
func adoptSegment(name string, g Geometry, fd int) (*segment, error) {
	segments.Lock()
	defer segments.Unlock()
	if s := segments.byName[name]; s != nil {
		s.users++
		s.spares = append(s.spares, fd)
		return s, nil
	}
	s := &segment{layout: g.layout(), name: name, fd: fd, users: 1}
	var err error
	if s.memory, err = mapFile(fd, s.size); err != nil {
		closeDescriptor(fd)
		return nil, err
	}
	// Advice only: a forked child should not keep the memory alive, and a core
	// dump should not fill in the pages that were never used.
	_ = unix.Madvise(s.memory, unix.MADV_DONTFORK)
	_ = unix.Madvise(s.memory, unix.MADV_DONTDUMP)
	segments.byName[name] = s
	return s, nil
}

func mapFile(fd, size int) (memory []byte, err error) {
	var stat unix.Stat_t
	if err = unix.Fstat(fd, &stat); err == nil && stat.Size != int64(size) {
		return nil, backends.Faultf(backends.ErrMismatch, nil,
			"the host's shared memory has %d bytes, not %d: do the ranks run the same lccl?", stat.Size, size)
	}
	if err == nil {
		memory, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		return nil, systemError("mapping shared memory", err)
	}
	return memory, nil
}

func (s *segment) release() {
	segments.Lock()
	defer segments.Unlock()
	if s.users--; s.users > 0 {
		return
	}
	delete(segments.byName, s.name)
	_ = unix.Munmap(s.memory) // fails only for a range that is not mapped
	for _, fd := range append(s.spares, s.fd) {
		closeDescriptor(fd)
	}
}

// reserve gives a range its memory now, when the lack of it is an error and not a SIGBUS.
func (s *segment) reserve(offset, size int) error {
	if err := allocate(s.fd, offset, size); err != nil {
		return systemError(fmt.Sprintf("allocating %d KiB of shared memory", size>>10), err)
	}
	return nil
}

func allocate(fd, offset, size int) error {
	for {
		switch err := unix.Fallocate(fd, 0, int64(offset), int64(size)); {
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.EOPNOTSUPP): // some sandboxes; pages then come on first touch
			return nil
		default:
			return err
		}
	}
}

// lock runs a record-lock command on rank's byte of the file, and returns the
// lock type that the kernel leaves in the request.
func (s *segment) lock(command, rank int) (int16, error) {
	request := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(rank), Len: 1}
	err := unix.FcntlFlock(uintptr(s.fd), command, &request)
	return request.Type, err
}

func closeDescriptor(fd int) {
	descriptors.Closing(fd)
	_ = unix.Close(fd) // nothing is buffered, so nothing can be lost
}

func systemError(doing string, err error) error {
	return backends.Faultf(backends.ErrSystem, nil, "%s: %v", doing, err)
}
