package main

// #include "bridge.h"
import "C"

import (
	"encoding/json"

	"lccl/internal/launcher"
)

//export lcclgo_describe_launch
func lcclgo_describe_launch(out **C.char) C.lccl_status {
	return exportText(out, "json", func() ([]byte, error) {
		process, err := launcher.Read(getenv)
		if err != nil {
			return nil, err
		}
		m, err := process.Meeting()
		if err != nil {
			return nil, err
		}
		return json.Marshal(map[string]any{"rank": process.Rank, "size": process.Size, "host": m.Host, "port": m.Port, "job": m.Job})
	})
}
