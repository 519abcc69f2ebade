package gpu

import "lccl/internal/cuda"

const pageSize = 16 << 10

// pinRecords pins a page, and cuts it into records of a size. It needs a current context.
// Pinning may wait for the device, so the caller holds no lock that a waiting stream depends on.
func pinRecords(size int) (page cuda.Pinned, records []cuda.Pinned, err error) {
	page, err = cuda.AllocPinned(pageSize)
	for at := 0; err == nil && at < pageSize; at += size {
		records = append(records, page.Section(at, size))
	}
	return page, records, err
}

// freePages needs a current context, and fails only once that has.
func freePages(pages []cuda.Pinned) {
	for _, page := range pages {
		_ = page.Free()
	}
}
