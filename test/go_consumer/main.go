// A typical consumer of Debezium's change events. It decodes each line of its input into typed
// structs, and prints them again.
package main

import (
	"encoding/json"
	"io"
	"log"
	"os"
)

type column struct {
	Type     string `json:"type"`
	Optional bool   `json:"optional"`
	Field    string `json:"field"`
}

type change struct {
	Schema struct {
		Fields []struct {
			column
			Fields []column `json:"fields"`
		} `json:"fields"`
	} `json:"schema"`
	Payload struct {
		Before map[string]any `json:"before"`
		After  map[string]any `json:"after"`
		Op     string         `json:"op"`
		TsMs   int64          `json:"ts_ms"`
		Source struct {
			Version   string `json:"version"`
			Connector string `json:"connector"`
			Name      string `json:"name"`
			TsMs      int64  `json:"ts_ms"`
			Snapshot  string `json:"snapshot"`
			Db        string `json:"db"`
			Schema    string `json:"schema"`
			Table     string `json:"table"`
			TxID      int64  `json:"txId"`
			Lsn       int64  `json:"lsn"`
			Xmin      *int64 `json:"xmin"`
		} `json:"source"`
	} `json:"payload"`
}

func main() {
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	in.UseNumber()
	for {
		var event change
		if err := in.Decode(&event); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		if err := out.Encode(event); err != nil {
			log.Fatal(err)
		}
	}
}
