version: "2"
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, misspell, nilnesserr, unconvert, unparam, usestdlibvars]
  exclusions:
    rules:
      # avo's instructions read as assembly only with dot imports.
      - path: internal/probe/gen/
        text: ST1001
formatters:
  enable: [gofmt]
