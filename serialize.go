package bloomsync

import (
	"bytes"
	"encoding/base64"
	"io"

	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/file"
	"github.com/bloomsync/bloomsync/internal/probe"
)

// WriteTo streams the filter to w in the format of docs/formats.md. Others may
// add meanwhile; the file has every key added before the call.
func (f *Filter[K]) WriteTo(w io.Writer) (int64, error) {
	list, err := f.layers()
	if err != nil {
		return 0, err
	}
	return file.Write(w, list)
}

// Read reads one filter that WriteTo wrote, and no byte past it. A damaged
// file is [ErrCorrupt], one from a later release [ErrVersion], and one with
// the other kind of key [ErrMismatch].
//
// If r ends before the first byte, as a stream does after its last filter, the
// error matches [io.EOF] as well as ErrCorrupt. A file cut short never does.
func Read[K Key](r io.Reader) (*Filter[K], error) {
	return filterOf[K](file.Read(r, probe.TypeFor[K]().Integer()))
}

// The Marshal methods take f by value. Otherwise an encoder would pass over
// them for a Filter in a struct that it was given by value, and write {}.

// MarshalBinary returns what WriteTo writes. Package gob uses it.
func (f Filter[K]) MarshalBinary() ([]byte, error) {
	list, err := f.layers()
	if err != nil {
		return nil, err
	}
	buf := bytes.NewBuffer(make([]byte, 0, file.Size(list)))
	_, err = file.Write(buf, list)
	return buf.Bytes(), err
}

// UnmarshalBinary replaces f with the filter in data. Nothing else may use f
// meanwhile, and earlier copies of f stay the old filter. On an error f is unchanged.
func (f *Filter[K]) UnmarshalBinary(data []byte) error {
	if f == nil {
		return fault.New(ErrInvalid, "cannot unmarshal into a nil *Filter")
	}
	if len(data) == 0 {
		// Not io.EOF, which a decoder's caller would take for the end of its stream.
		return fault.New(ErrCorrupt, "the data is empty")
	}
	r := bytes.NewReader(data)
	read, err := Read[K](r)
	if err != nil {
		return err
	}
	if r.Len() > 0 {
		return fault.New(ErrCorrupt, "%d bytes follow the filter", r.Len())
	}
	*f = *read
	return nil
}

// MarshalText returns what WriteTo writes, in standard base64. In JSON a
// Filter is that string, and a nil *Filter is null. The zero Filter is
// [ErrInvalid], so tag a field that may be unset with omitzero.
func (f Filter[K]) MarshalText() ([]byte, error) {
	list, err := f.layers()
	if err != nil {
		return nil, err
	}
	buf := bytes.NewBuffer(make([]byte, 0, base64.StdEncoding.EncodedLen(file.Size(list))))
	text := base64.NewEncoder(base64.StdEncoding, buf)
	if _, err := file.Write(text, list); err != nil {
		return nil, err
	}
	err = text.Close()
	return buf.Bytes(), err
}

// UnmarshalText is UnmarshalBinary for what MarshalText returns. It ignores line breaks.
func (f *Filter[K]) UnmarshalText(text []byte) error {
	data, err := base64.StdEncoding.Strict().AppendDecode(nil, text)
	if err != nil {
		return fault.New(ErrCorrupt, "the text is not a filter: %w", err)
	}
	return f.UnmarshalBinary(data)
}
