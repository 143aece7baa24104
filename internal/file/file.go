// Package file reads and writes the file format that docs/formats.md specifies.
package file

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"strings"
	"time"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/layer"
	"github.com/bloomsync/bloomsync/internal/probe"
	"github.com/bloomsync/bloomsync/internal/words"
)

const (
	// The magic holds a high byte and a CRLF, so that a transfer as text spoils it.
	magic = "\x89BLOOM\r\n"
	// maxVersion is the latest that this release reads. A file is written in the lowest that can hold it.
	maxVersion = 2
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type preamble struct {
	Magic   [len(magic)]byte
	Version uint32
}

type header struct {
	Hash     probe.HashID
	Fixed    bool
	Layers   uint16
	Seed     uint64
	Capacity uint64
	Rate     float64
	MaxBytes uint64
	Window   time.Duration
	Base     probe.Geometry
}

// features follows the preamble from version 2 on. It has a bit for each extension that a reader must know.
type features uint64

const knownFeatures features = 0

func hasFeatures(version uint32) bool { return version >= 2 }

func selectVersion(s layer.Spec) uint32 { return uint32(s.Hash.FormatVersion()) }

type record struct {
	Geometry probe.Geometry
	Capacity uint64
	Until    int64
	Step     uint8
	_        [7]byte
}

// Size is the number of bytes that Write writes.
func Size(l *layer.List) int {
	const checksums = 2 * crc32.Size
	size := binary.Size(preamble{}) + binary.Size(header{}) + len(l.Layers)*binary.Size(record{}) + int(layer.TotalBytes(l.Shapes())) + checksums
	if hasFeatures(selectVersion(l.Spec)) {
		size += binary.Size(knownFeatures)
	}
	return size
}

// writer keeps the count, the checksum and the first error.
type writer struct {
	w   io.Writer
	n   int64
	sum uint32
	err error
}

func (w *writer) Write(b []byte) (int, error) {
	if w.err == nil {
		w.sum = crc32.Update(w.sum, castagnoli, b)
		var n int
		n, w.err = w.w.Write(b)
		w.n += int64(n)
	}
	return len(b), w.err
}

func put[T any](w *writer, value T) { _ = binary.Write(w, binary.LittleEndian, value) } // w keeps the error

// Write checksums the copy that it writes, so others may add meanwhile.
func Write(dst io.Writer, l *layer.List) (int64, error) {
	w, s := &writer{w: dst}, l.Spec
	records := make([]record, len(l.Layers))
	for i, y := range l.Layers {
		records[i] = record{Geometry: y.Geometry, Capacity: y.Capacity, Until: y.Until, Step: y.Step}
	}
	version := selectVersion(s)
	put(w, preamble{[len(magic)]byte([]byte(magic)), version})
	if hasFeatures(version) {
		put(w, features(0))
	}
	put(w, header{s.Hash.ID(), s.Fixed, uint16(len(records)), s.Seed, s.Capacity, s.Rate, s.MaxBytes, s.Window, s.Base})
	put(w, records)
	w.checksum()

	for _, y := range l.Layers {
		if w.err == nil {
			w.err = y.Data.Words().Write(w)
		}
	}
	w.checksum()
	return w.n, w.err
}

// checksum ends a section.
func (w *writer) checksum() {
	put(w, w.sum)
	w.sum = 0
}

type reader struct {
	r   io.Reader
	n   int64
	sum uint32
}

func (r *reader) Read(b []byte) (int, error) {
	n, err := r.r.Read(b)
	r.n += int64(n)
	r.sum = crc32.Update(r.sum, castagnoli, b[:n])
	return n, err
}

func get[T any](r *reader, into T) error { return binary.Read(r, binary.LittleEndian, into) }

// checksum ends a section.
func (r *reader) checksum(section string) error {
	want := r.sum
	var stored uint32
	if err := get(r, &stored); err != nil {
		return err
	}
	if r.sum = 0; stored != want {
		return fault.New(fault.ErrCorrupt, "the checksum of the file's %s is wrong", section)
	}
	return nil
}

// Read reads one filter, which must hold the given kind of key. Its error
// matches io.EOF only if src ends before the first byte.
func Read(src io.Reader, integers bool) (*layer.List, error) {
	r := &reader{r: src}
	list, err := r.filter(integers)
	if r.n == 0 && err == io.EOF { //nolint:errorlint // only a bare io.EOF is a clean end
		return nil, fault.New(fault.ErrCorrupt, "the file is empty or has no more filters: %w", io.EOF)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, fault.New(fault.ErrCorrupt, "the file is cut short: %w", io.ErrUnexpectedEOF)
	}
	return list, err
}

// HasMagic reports whether src starts like a filter, which may be truncated or have altered line ends.
func HasMagic(src io.Reader) (bool, error) {
	name := magic[:strings.IndexByte(magic, '\r')]
	start, err := io.ReadAll(io.LimitReader(src, int64(len(name))))
	return strings.HasPrefix(name, string(start)), err
}

// ReadSpec reads only the header of a filter.
func ReadSpec(src io.Reader) (layer.Spec, error) {
	spec, _, err := (&reader{r: src}).description()
	return spec, err
}

func (r *reader) filter(integers bool) (*layer.List, error) {
	spec, shapes, err := r.description()
	if err == nil {
		err = spec.CheckKeys(integers)
	}
	if err != nil {
		return nil, err
	}
	layers := make([]layer.Layer, len(shapes))
	for i, shape := range shapes {
		bits, err := words.Read(r, shape.Bytes())
		if err != nil {
			return nil, err
		}
		layers[i] = layer.Layer{Shape: shape, Data: layer.BitsFromWords(bits, shape.Geometry)}
	}
	if err := r.checksum("bits"); err != nil {
		return nil, err
	}
	return layer.NewList(spec, layers), nil
}

func (r *reader) description() (spec layer.Spec, shapes []layer.Shape, err error) {
	var p preamble
	n, err := io.ReadFull(r, p.Magic[:])
	switch start := string(p.Magic[:n]); {
	case start == magic[:n]:
	case n == len(magic) && (start[:3] == magic[:3] || start[3:] == magic[3:]): // as after a change of line ends, or of the eighth bit
		return spec, nil, fault.New(fault.ErrCorrupt, "the file's first bytes are altered; was it copied as text?")
	default:
		return spec, nil, fault.New(fault.ErrMismatch, "this is not a bloomsync file; another library's filter must be built again from its keys")
	}
	if err == nil {
		err = get(r, &p.Version)
	}
	if err != nil {
		return spec, nil, err
	}
	if p.Version < 1 || p.Version > maxVersion {
		return spec, nil, fault.New(fault.ErrVersion, "the file has version %d, and this release reads versions 1 to %d", p.Version, maxVersion)
	}
	if hasFeatures(p.Version) {
		var required features
		if err := get(r, &required); err != nil {
			return spec, nil, err
		}
		if unknown := required &^ knownFeatures; unknown != 0 { // which may change the layout of all that follows
			return spec, nil, fault.New(fault.ErrVersion, "the file requires features %#x, which this release lacks", uint64(unknown))
		}
	}
	var h header
	if err := get(r, &h); err != nil {
		return spec, nil, err
	}
	records := make([]record, min(h.Layers, layer.MaxLayers))
	if err := get(r, records); err != nil {
		return spec, nil, err
	}
	if err := r.checksum("header"); err != nil {
		return spec, nil, err
	}
	hash, err := h.Hash.Hash()
	if err != nil {
		return spec, nil, err
	}
	spec = layer.Spec{
		Seed: h.Seed, Hash: hash, Capacity: h.Capacity, Rate: h.Rate,
		MaxBytes: h.MaxBytes, Fixed: h.Fixed, Window: h.Window, Base: h.Base,
	}
	for _, rec := range records {
		shapes = append(shapes, layer.Shape{Geometry: rec.Geometry, Capacity: rec.Capacity, Step: rec.Step, Until: rec.Until})
	}
	return spec, shapes, spec.Validate(shapes)
}
