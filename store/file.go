package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"lccl/internal/descriptors"
	"lccl/internal/entropy"
	"lccl/internal/poll"
)

type fileLocation string

func (path fileLocation) name() string { return fmt.Sprintf("file store %q", string(path)) }

func (path fileLocation) open(ctx context.Context) (driver, error) {
	d := &fileDriver{path: string(path)}
	err := withFile(d.path, os.O_RDWR|os.O_CREATE, func(file *os.File) error {
		return d.locked(ctx, file, func() error {
			if err := initialize(file); err != nil {
				return err
			}
			return d.log.catchUp(file)
		})
	})
	return d, err
}

// initialize makes an empty file a store.
func initialize(file *os.File) error {
	info, err := file.Stat()
	switch {
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return errors.New("it is not a regular file")
	case info.Size() == 0:
		_, err = file.WriteAt(fileHeader{id: entropy.Uint64(), start: fileHeaderSize, end: fileHeaderSize}.encode(), 0)
	}
	return err
}

// A fileDriver opens its file afresh for each access. That makes the file's lock
// work between goroutines too, and makes NFS show what other hosts wrote.
type fileDriver struct {
	path string
	mu   sync.Mutex // guards log; taken after the file's lock
	log  fileLog
}

func (d *fileDriver) close() error { return nil }

// do polls for missing keys: inotify does not see writes from other hosts.
func (d *fileDriver) do(ctx context.Context, r request) (answer entry, err error) {
	err = poll.Until(ctx, func() (bool, error) {
		err := withFile(d.path, os.O_RDWR, func(file *os.File) (err error) {
			answer, err = d.attempt(ctx, file, r)
			return err
		})
		return answer.exists || !r.op.blocks(), err
	})
	return answer, err
}

func (d *fileDriver) attempt(ctx context.Context, file *os.File, r request) (answer entry, err error) {
	if r.op.blocks() || r.op == opCheck {
		if e, current := d.cached(file, r.key); current {
			return r.answer(e, e), nil
		}
	}
	err = d.locked(ctx, file, func() error {
		if err := d.log.catchUp(file); err != nil {
			return err
		}
		old := d.log.records[r.key].entry
		next, written, err := r.apply(old)
		if written {
			err = d.log.append(file, r.key, next)
		}
		answer = r.answer(old, next)
		return err
	})
	return answer, err
}

// cached answers without the file's lock if nothing has been committed since we
// last read, so that ranks that wait do not starve those that write.
func (d *fileDriver) cached(file *os.File, key string) (e entry, current bool) {
	h, err := readFileHeader(file)
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.log.records[key].entry, err == nil && h == d.log.header
}

// withFile lends use the file at path, which is reported to the host while it is open.
func withFile(path string, flag int, use func(*os.File) error) error {
	file, err := os.OpenFile(path, flag, 0o600)
	if err != nil {
		return err
	}
	descriptors.OpenedConn(file)
	err = use(file)
	descriptors.ClosingConn(file)
	return errors.Join(err, file.Close())
}

func (d *fileDriver) locked(ctx context.Context, file *os.File, use func() error) error {
	fd := int(file.Fd())
	// A blocking flock could not be interrupted when ctx ends.
	err := poll.Until(ctx, func() (bool, error) {
		err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB)
		if errors.Is(err, unix.EWOULDBLOCK) || errors.Is(err, unix.EINTR) {
			return false, nil
		}
		return true, err
	})
	if err != nil {
		if ctx.Err() != nil {
			return errors.New("the file was locked by another call or process")
		}
		return fmt.Errorf("lock the file: %w", err)
	}
	d.mu.Lock()
	err = use()
	d.mu.Unlock()
	// Closing would not unlock while a forked child has a copy of the descriptor.
	return errors.Join(err, unix.Flock(fd, unix.LOCK_UN))
}
