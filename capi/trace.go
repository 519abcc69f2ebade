package main

// #include "bridge.h"
import "C"

import (
	"errors"

	"lccl/backends"
	"lccl/internal/setting"
	"lccl/internal/trace"
	"lccl/processgroup"
)

//export lcclgo_trace_dump
func lcclgo_trace_dump(directory *C.const_char) C.lccl_status {
	return export(func() error {
		if directory != nil {
			return processgroup.DumpTrace(C.GoString(directory))
		}
		if path := setting.Path(getenv, "LCCL_TRACE_DIR"); path != "" {
			return processgroup.DumpTrace(path)
		}
		return invalidf("directory is null, and LCCL_TRACE_DIR is not set")
	})
}

//export lcclgo_trace_explain
func lcclgo_trace_explain(directory *C.const_char, out **C.char) C.lccl_status {
	return exportText(out, "text", func() (string, error) {
		if directory == nil {
			return "", null("directory")
		}
		text, err := trace.Explain(C.GoString(directory))
		return text, classified(err)
	})
}

//export lcclgo_trace_export
func lcclgo_trace_export(directory, path *C.const_char) C.lccl_status {
	return export(func() error {
		if directory == nil || path == nil {
			return null("directory or path")
		}
		return classified(trace.Export(C.GoString(directory), C.GoString(path)))
	})
}

// classified gives an error of package trace a class, and leaves its words alone.
func classified(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, trace.ErrInput):
		return classedError{err, backends.ErrInvalid}
	}
	return classedError{err, backends.ErrSystem}
}

type classedError struct {
	error
	class error
}

func (e classedError) Unwrap() error { return e.class }
