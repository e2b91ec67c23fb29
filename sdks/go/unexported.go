package hailwire

import (
	"cmp"
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
)

var (
	lostFields sync.Map // By reflect.Type.

	ownEncodings = []reflect.Type{messageType, reflect.TypeFor[json.Marshaler](), reflect.TypeFor[encoding.TextMarshaler]()}
)

// lostField names an unexported field that JSON would drop from a value of this type, if any.
// A library's fields do not count, since the program can neither read nor change them.
func lostField(t reflect.Type) string {
	name, ok := lostFields.Load(t)
	if !ok {
		name = findLostField(t, map[reflect.Type]bool{})
		lostFields.Store(t, name)
	}
	return name.(string)
}

func findLostField(t reflect.Type, seen map[reflect.Type]bool) (name string) {
	if seen[t] || slices.ContainsFunc(ownEncodings, reflect.PointerTo(t).Implements) {
		return ""
	}
	seen[t] = true
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		return findLostField(t.Elem(), seen)
	case reflect.Struct:
		for field := range t.Fields() {
			switch {
			case field.Tag.Get("json") == "-" || field.Name == "_" || field.Type.Size() == 0:
			case field.IsExported() || field.Anonymous && isStruct(field.Type):
				name = cmp.Or(name, findLostField(field.Type, seen))
			case isOwnPackage(field.PkgPath):
				return fmt.Sprintf("%s.%s", cmp.Or(t.Name(), "struct"), field.Name)
			}
		}
	}
	return name
}

func isStruct(t reflect.Type) bool {
	return t.Kind() == reflect.Struct || t.Kind() == reflect.Pointer && t.Elem().Kind() == reflect.Struct
}

func isOwnPackage(path string) bool {
	return path == "main" || strings.HasPrefix(strings.TrimSuffix(path, "_test")+"/", mainModule()+"/")
}
