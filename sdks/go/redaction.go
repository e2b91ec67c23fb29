package hailwire

import (
	"reflect"
	"runtime/debug"
	"strings"
	"sync"
)

// publicText is an error's text for callers and the journal. A library's error may quote an address,
// a query or a key, so its type stands in for its text.
func publicText(err error) string {
	text := err.Error()
	for each := range errorTree(err) {
		if isFromLibrary(each) && each.Error() != "" {
			text = strings.ReplaceAll(text, each.Error(), reflect.TypeOf(each).String()+" (the agent's log has the cause)")
		}
	}
	return maskSecrets(text)
}

// isFromLibrary reports whether another module defines the error's type, as a struct with fields.
// Any other error is a constant, or came from errors.New or fmt.Errorf, which do not say who called them.
func isFromLibrary(err error) bool {
	kind := reflect.TypeOf(err)
	if kind != nil && kind.Kind() == reflect.Pointer {
		kind = kind.Elem()
	}
	if kind == nil || kind.Kind() != reflect.Struct || kind.NumField() == 0 {
		return false
	}
	switch path := strings.TrimSuffix(kind.PkgPath(), "_test"); path {
	case "", "errors", "fmt", reflect.TypeFor[Error]().PkgPath():
		return false
	default:
		return !isOwnPackage(path)
	}
}

var mainModule = sync.OnceValue(func() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Path
	}
	return ""
})
