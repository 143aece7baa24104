package main

import (
	"flag"
	"fmt"
	"html"
	"os"
	"slices"
	"strings"
)

var chartPath = flag.String("chart", "", "file to which the local suite writes its chart, as SVG")

// bars is one panel of the chart: the ns a key of each filter.
type bars struct {
	title string
	names []string
	ns    []float64
}

// writeChart draws keys a second, each panel to its own scale.
func writeChart(panels []bars) {
	const left, width, barHeight, panelGap = 290, 380, 22, 42
	var body strings.Builder
	y := 0
	for _, p := range panels {
		y += panelGap
		fmt.Fprintf(&body, `<text x="12" y="%d" font-weight="bold">%s</text>`+"\n", y-12, html.EscapeString(p.title))
		for i, name := range p.names {
			length, colour := width*slices.Min(p.ns)/p.ns[i], "#9aa4ad"
			if strings.HasPrefix(name, "bloomsync") {
				colour = "#0b7285"
			}
			fmt.Fprintf(&body, `<text x="%d" y="%d" text-anchor="end">%s</text><rect x="%d" y="%d" width="%.0f" height="%d" fill="%s"/><text x="%.0f" y="%d">%s (%s ns)</text>`+"\n",
				left-8, y+14, html.EscapeString(name), left, y, length, barHeight-4, colour, left+length+6, y+14, figure(1000/p.ns[i]), figure(p.ns[i]))
			y += barHeight
		}
	}
	check(os.WriteFile(*chartPath, fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="780" height="%d" font-family="sans-serif" font-size="13">`+
		"\n"+`<rect width="100%%" height="100%%" fill="white"/>`+"\n%s</svg>\n", y+14, &body), 0o644))
}
