// RUN: quantir-opt %s --split-input-file --to-loops=hoist-invariants | FileCheck %s

// The exponentials do not depend on the iteration, and the rows are appended in place.
// CHECK: exp(x0[
// CHECK: loop [[ROWS:t[0-9]+]] = f32[{{size[0-9]+}}, 64]
// CHECK: for each [[TRIP:trip[0-9]+]]:
// CHECK-NEXT: continue if -[[TRIP]] + 4 >= 0
// CHECK-NOT: exp(
// CHECK: yield append(
#row = affine_map<(i, j) -> (j)>
#all = affine_map<(i, j) -> (i, j)>
func.func @main(%x: tensor<64xf32>, %first: tensor<2x64xf32>) -> tensor<?x64xf32> {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %count = arith.constant 5 : i64
  %start = tensor.cast %first : tensor<2x64xf32> to tensor<?x64xf32>
  %trips, %last = scf.while (%i = %zero, %rows = %start) : (i64, tensor<?x64xf32>) -> (i64, tensor<?x64xf32>) {
    %more = arith.cmpi slt, %i, %count : i64
    scf.condition(%more) %i, %rows : i64, tensor<?x64xf32>
  } do {
  ^bb0(%i: i64, %rows: tensor<?x64xf32>):
    %powers = math.exp %x : tensor<64xf32>
    %step = arith.sitofp %i : i64 to f32
    %new = linalg.generic {indexing_maps = [#row, #all], iterator_types = ["parallel", "parallel"]}
        ins(%powers : tensor<64xf32>) outs(%first : tensor<2x64xf32>) {
    ^bb0(%power: f32, %unused: f32):
      %scaled = arith.mulf %power, %step : f32
      linalg.yield %scaled : f32
    } -> tensor<2x64xf32>
    %longer = tensor.concat dim(0) %rows, %new : (tensor<?x64xf32>, tensor<2x64xf32>) -> tensor<?x64xf32>
    %next = arith.addi %i, %one : i64
    scf.yield %next, %longer : i64, tensor<?x64xf32>
  }
  return %last : tensor<?x64xf32>
}

// -----

// The slice may not fit, which must not matter if the loop never runs.
// CHECK: for each
// CHECK: check {{.*}}the slice does not fit
// CHECK: exp(x0[
#row = affine_map<(i, j) -> (j)>
#all = affine_map<(i, j) -> (i, j)>
func.func @main(%x: tensor<?xf32>, %go: tensor<i1>, %first: tensor<2x64xf32>) -> tensor<2x64xf32> {
  %more = tensor.extract %go[] : tensor<i1>
  %last = scf.while (%rows = %first) : (tensor<2x64xf32>) -> tensor<2x64xf32> {
    scf.condition(%more) %rows : tensor<2x64xf32>
  } do {
  ^bb0(%rows: tensor<2x64xf32>):
    %part = tensor.extract_slice %x[0] [64] [1] : tensor<?xf32> to tensor<64xf32>
    %powers = math.exp %part : tensor<64xf32>
    %new = linalg.generic {indexing_maps = [#row, #all], iterator_types = ["parallel", "parallel"]}
        ins(%powers : tensor<64xf32>) outs(%rows : tensor<2x64xf32>) {
    ^bb0(%power: f32, %old: f32):
      %sum = arith.addf %power, %old : f32
      linalg.yield %sum : f32
    } -> tensor<2x64xf32>
    scf.yield %new : tensor<2x64xf32>
  }
  return %last : tensor<2x64xf32>
}
