package protocol

import (
	"encoding/hex"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
)

// IDLength is the number of hex digits in a layer's ID.
const IDLength = 16

// Layer is a layer whose shards are in Redis.
type Layer struct {
	ID string `json:"id"`
	layer.Shape
	Born Stamp `json:"born"`
	// Each shard's header must reach these two marks. Through is the layer's last
	// entry that a checkpoint has saved, and Merged the last write that bypassed the log.
	Through Stamp `json:"through,omitempty"`
	Merged  Stamp `json:"merged,omitempty"`
	// Revision rises with each such write, to at least the stamp of its keys, and tells
	// replicas to read the shards. While it is 0, all of the layer's keys have come through the log.
	Revision Stamp `json:"revision,omitempty"`
}

// newestSaved is at or after the stamp of every key in l's shards.
func (l Layer) newestSaved() Stamp {
	if l.Revision == 0 {
		return l.Through
	}
	return max(l.Through, l.Revision, l.Born)
}

// Rebuild marks a rebuild in progress, or one that was abandoned.
type Rebuild struct {
	Owner string  `json:"owner,omitempty"` // empty once it is abandoned
	From  Stamp   `json:"from,omitempty"`  // the cutoff that it sets when it ends
	Rate  float64 `json:"rate,omitempty"`  // that it aims for
	Tries int     `json:"tries,omitempty"` // since the last that ended
}

// State is all of a filter but its bits. It changes only by compare-and-swap.
type State struct {
	// Features lists the extensions of format 2 that a reader must know. This release knows none.
	Features   []string   `json:"features,omitempty"`
	Spec       layer.Spec `json:"spec,omitzero"`
	Layers     []Layer    `json:"layers,omitempty"` // oldest first
	Mirror     bool       `json:"mirror,omitempty"`
	Incomplete bool       `json:"incomplete,omitempty"`
	Deleted    bool       `json:"deleted,omitempty"`
	Rebuild    Rebuild    `json:"rebuild,omitzero"`
	Scans      Scans      `json:"scans,omitzero"`
	// Cutoff tells removal from loss: keys with an earlier stamp were removed on purpose.
	Cutoff   Stamp `json:"cutoff,omitempty"`
	Deadline int64 `json:"deadline,omitempty"` // Unix ms; 0 for none
	// The shards hold the log through Watermark. Written is Meta.Written there,
	// and Retained the bytes before it that are not yet trimmed.
	Watermark Position `json:"watermark,omitzero"`
	Written   int64    `json:"written,omitempty"`
	Retained  int64    `json:"retained,omitempty"`
}

// ParseState reads the state that was committed at version.
func ParseState(text string, version Position) (s State, err error) {
	switch err := json.Unmarshal([]byte(text), &s); {
	case len(s.Features) > 0:
		return State{}, fault.New(fault.ErrVersion, "the filter requires the features %.40q, which this release lacks", s.Features)
	case errors.Is(err, fault.ErrVersion):
		return State{}, err
	case err != nil:
		return State{}, fault.New(fault.ErrCorrupt, "the state cannot be read: %w", err)
	}
	if s.Watermark == (Position{}) {
		s.Watermark = version // this commit has started the log
	}
	if s.Deleted {
		return State{Deleted: true, Cutoff: s.Cutoff}, nil
	}
	if !s.Scans.isValid() {
		s.Scans = Scans{} // which leads to a scan
	}
	for i, l := range s.Layers {
		if _, err := hex.DecodeString(l.ID); err != nil || len(l.ID) != IDLength || s.Index(l.ID) != i {
			return State{}, fault.New(fault.ErrCorrupt, "%.40q is not a layer's ID", l.ID)
		}
	}
	if err := s.Spec.Validate(s.Shapes()); err != nil {
		return State{}, err
	}
	return s, nil
}

// FormatVersion is the lowest in which this release can write s.
func (s *State) FormatVersion() int {
	if s.Mirror || s.Scans != (Scans{}) {
		return 2
	}
	return s.Spec.Hash.FormatVersion()
}

// Top is the layer that takes new keys.
func (s *State) Top() Layer { return s.Layers[len(s.Layers)-1] }

// Index returns the place of a layer in Layers, or -1.
func (s *State) Index(id string) int {
	return slices.IndexFunc(s.Layers, func(l Layer) bool { return l.ID == id })
}

// Shapes describes the layers.
func (s *State) Shapes() []layer.Shape { return ShapesOf(s.Layers) }

// ShapesOf describes layers.
func ShapesOf(layers []Layer) []layer.Shape {
	shapes := make([]layer.Shape, len(layers))
	for i, l := range layers {
		shapes[i] = l.Shape
	}
	return shapes
}

// Live returns the layers whose keys are not yet forgotten.
func (s *State) Live(now Moment) []Layer {
	return slices.DeleteFunc(slices.Clone(s.Layers), func(l Layer) bool { return s.Spec.HasExpired(l.Shape, now.Earliest) })
}

// Bytes is the size of all layers.
func (s *State) Bytes() (bytes int64) {
	for i := range s.Layers {
		bytes += int64(s.Layers[i].Bytes())
	}
	return bytes
}

// nextCutoff is the cutoff that holds once a rebuild in progress has ended.
func (s *State) nextCutoff() Stamp {
	if s.Rebuild.Owner == "" {
		return s.Cutoff
	}
	return max(s.Cutoff, s.Rebuild.From)
}

// IsPastDeadline is for a deadline in Unix ms, or 0 for none.
func IsPastDeadline(deadline int64, now time.Time) bool {
	return deadline != 0 && now.UnixMilli() >= deadline
}

// joinable reports whether layers of one spec can stand beside layers of the other.
func joinable(a, b layer.Spec) bool {
	return a.Hasher == b.Hasher && a.Window == b.Window && (a.Window == 0 || a.Base == b.Base)
}
