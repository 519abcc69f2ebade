package store

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"time"
)

// Smaller logs are not worth rewriting.
const minCompactionSize = 256 << 10

type logFile interface {
	io.ReaderAt
	io.WriterAt
	Truncate(size int64) error
}

// A fileLog mirrors the log of a store file. Its methods need the file's lock.
//
// A writer may be killed at any point. So it writes data only outside the range
// that the header names, and then commits by writing the header, which is one
// system call within one page.
type fileLog struct {
	header    fileHeader // of the log that records reflects
	records   map[string]record
	compactAt int64 // the size of log at which to try a compaction
}

// catchUp reads what others have committed.
func (l *fileLog) catchUp(file logFile) error {
	h, err := readFileHeader(file)
	if err != nil {
		return err
	}
	if l.records != nil && h.id != l.header.id {
		return errors.New("the file was replaced while in use")
	}
	if l.records == nil || h.generation != l.header.generation || h.start != l.header.start || h.end < l.header.end {
		l.header, l.records = fileHeader{h.id, h.generation, h.start, h.start}, map[string]record{}
	}
	unread := bufio.NewReader(io.NewSectionReader(file, l.header.end, h.end-l.header.end))
	for l.header.end < h.end {
		r, size, err := readRecord(unread)
		if err != nil {
			return err
		}
		l.remember(r)
		l.header.end += size
	}
	return nil
}

func (l *fileLog) remember(r record) {
	if r.exists {
		l.records[r.key] = r
	} else {
		delete(l.records, r.key)
	}
}

// append commits a key's new state. If it fails, the key keeps its old one.
func (l *fileLog) append(file logFile, key string, e entry) error {
	now := time.Now()
	if err := l.compact(file, now); err != nil {
		return err
	}
	// Drop whatever a compaction or a killed writer left after the log.
	if err := file.Truncate(l.header.end); err != nil {
		return err
	}
	r := record{key, entry{bytes.Clone(e.value), e.exists}, now.Unix()}
	if err := l.commit(file, l.header.generation, l.header.start, l.header.end, r.appendTo(nil)); err != nil {
		return err
	}
	l.remember(r)
	return nil
}

// commit writes data at offset, and makes the log run from start to data's end.
func (l *fileLog) commit(file logFile, generation uint64, start, offset int64, data []byte) error {
	if _, err := file.WriteAt(data, offset); err != nil {
		return err
	}
	h := fileHeader{l.header.id, generation, start, offset + int64(len(data))}
	if _, err := file.WriteAt(h.encode(), 0); err != nil {
		return err
	}
	l.header = h
	return nil
}

// compact rewrites a log that is mostly overwritten, deleted or expired records.
// It works in place, so that no temporary file can be left behind: the live
// records are committed once after the log, and then again over it.
func (l *fileLog) compact(file logFile, now time.Time) error {
	size := l.header.end - fileHeaderSize
	if size < max(l.compactAt, minCompactionSize) {
		return nil
	}
	var data []byte
	live := map[string]record{}
	for key, r := range l.records {
		if !isMeetingKey(key) || r.writtenAt > now.Add(-meetingLifetime).Unix() {
			data, live[key] = r.appendTo(data), r
		}
	}
	l.compactAt = 2 * int64(len(data))
	if l.compactAt > size {
		return nil
	}
	for _, offset := range []int64{l.header.end, fileHeaderSize} {
		if err := l.commit(file, l.header.generation+1, offset, offset, data); err != nil {
			return err
		}
		l.records = live
	}
	return nil
}
