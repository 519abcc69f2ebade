package main

// #include "bridge.h"
import "C"

import (
	"encoding/json"

	"lccl/internal/status"
	"lccl/processgroup"
)

//export lcclgo_stats
func lcclgo_stats(out **C.char) C.lccl_status {
	return exportText(out, "json", func() ([]byte, error) { return json.Marshal(processgroup.Stats()) })
}

var reportFormats = map[string]func(*status.Report) string{
	"text": (*status.Report).Text, "json": (*status.Report).JSON, "prometheus": (*status.Report).Prometheus,
}

//export lcclgo_survey
func lcclgo_survey(pid C.int, format, directory *C.const_char, out **C.char) C.lccl_status {
	return exportText(out, "report", func() (string, error) {
		write := reportFormats[C.GoString(format)]
		if write == nil {
			return "", invalidf("the format is %q: it must be text, json or prometheus", C.GoString(format))
		}
		report, err := status.Survey(int(pid), directory != nil)
		if err == nil && directory != nil {
			err = report.Save(C.GoString(directory))
		}
		if err != nil {
			return "", err
		}
		return write(report), nil
	})
}
