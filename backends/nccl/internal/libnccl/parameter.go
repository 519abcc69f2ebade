package libnccl

// #include <dlfcn.h>
// #include <stdint.h>
//
// static uintptr_t version_address(void *library) { return (uintptr_t)dlsym(library, "ncclGetVersion"); }
// static int64_t call_parameter(uintptr_t function) { return ((int64_t (*)(void))function)(); }
import "C"

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"slices"
)

// RegistersGraphs reports whether NCCL registers the buffers of graphs. It reads NCCL_GRAPH_REGISTER once for
// the whole process, at the latest in this call, so the environment cannot tell. The function that can is not
// exported. NVIDIA's wheels have it in their symbol table, and with a library that does not, this fails.
func (l *Library) RegistersGraphs() (bool, error) {
	function, err := l.hiddenFunction("_Z22ncclParamGraphRegisterv")
	if err != nil {
		return false, fmt.Errorf("%s: %w", l.path, err)
	}
	return C.call_parameter(C.uintptr_t(function)) != 0, nil
}

// hiddenFunction returns the address of a function in the library's symbol table.
func (l *Library) hiddenFunction(name string) (uint64, error) {
	file, err := elf.Open(l.path)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }() // it was only read
	symbols, err := file.Symbols()
	if err != nil {
		return 0, err
	}
	find := func(name string) int {
		return slices.IndexFunc(symbols, func(s elf.Symbol) bool {
			return s.Name == name && s.Size > 0 && int(s.Section) < len(file.Sections)
		})
	}
	wanted, exported := find(name), find("ncclGetVersion")
	if wanted < 0 || exported < 0 {
		return 0, fmt.Errorf("there is no symbol %s", name)
	}
	symbol := symbols[wanted]
	address := uint64(C.version_address(l.handle)) - symbols[exported].Value + symbol.Value
	return address, checkLoaded(file.Sections[symbol.Section], symbol, address)
}

// checkLoaded fails unless a symbol's code is at address. The file may have been replaced since it was loaded.
func checkLoaded(section *elf.Section, symbol elf.Symbol, address uint64) error {
	memory, err := os.Open("/proc/self/mem") // where a wrong address is an error, and no crash
	if err != nil {
		return err
	}
	defer func() { _ = memory.Close() }() // it was only read
	stored, mapped := make([]byte, symbol.Size), make([]byte, symbol.Size)
	_, fileErr := section.ReadAt(stored, int64(symbol.Value-section.Addr))
	_, memoryErr := memory.ReadAt(mapped, int64(address))
	if err := errors.Join(fileErr, memoryErr); err != nil {
		return err
	}
	if !bytes.Equal(stored, mapped) {
		return errors.New("the file has changed since it was loaded")
	}
	return nil
}
