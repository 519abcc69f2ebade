package layering

import (
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// noImports leaves other packages empty. Only the calls within one matter here.
type noImports struct{}

func (noImports) Import(path string) (*types.Package, error) {
	p := types.NewPackage(path, filepath.Base(path))
	p.MarkComplete()
	return p, nil
}

// callsIn returns, for each file of a package, the other files that it calls, each with one such function.
func callsIn(t *testing.T, p *build.Package) map[string]map[string]string {
	set, info := token.NewFileSet(), &types.Info{Uses: map[*ast.Ident]types.Object{}}
	var files []*ast.File
	for _, name := range slices.Concat(p.GoFiles, p.CgoFiles) {
		file, err := parser.ParseFile(set, filepath.Join(p.Dir, name), nil, 0)
		require.NoError(t, err)
		files = append(files, file)
	}
	config := types.Config{Importer: noImports{}, FakeImportC: true, Error: func(error) {}}
	own, _ := config.Check(p.Name, set, files, info)
	calls := map[string]map[string]string{}
	for use, object := range info.Uses {
		f, ok := object.(*types.Func)
		if !ok || f.Pkg() != own {
			continue
		}
		if receiver := f.Signature().Recv(); receiver != nil && types.IsInterface(receiver.Type()) {
			continue
		}
		if from, to := set.File(use.Pos()).Name(), set.File(f.Pos()).Name(); from != to {
			if calls[from] == nil {
				calls[from] = map[string]string{}
			}
			calls[from][to] = f.Name()
		}
	}
	return calls
}

func TestCallsBetweenFilesMakeNoCircle(t *testing.T) {
	packages := 0
	require.NoError(t, filepath.WalkDir("../..", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if name := entry.Name(); name != ".." && strings.HasPrefix(name, ".") || slices.Contains([]string{"out", "dist", "python", "testdata", "__pycache__"}, name) {
			return filepath.SkipDir
		}
		p, _ := build.ImportDir(path, 0) // a folder without Go files gives an empty package
		calls := callsIn(t, p)
		packages += min(len(calls), 1)
		for left := -1; left != len(calls); { // Drop the files that call none of the rest. What stays is in or above a circle.
			left = len(calls)
			for _, callees := range calls {
				maps.DeleteFunc(callees, func(file, _ string) bool { return calls[file] == nil })
			}
			maps.DeleteFunc(calls, func(_ string, callees map[string]string) bool { return len(callees) == 0 })
		}
		assert.Empty(t, calls, path)
		return nil
	}))
	assert.Greater(t, packages, 40)
}
