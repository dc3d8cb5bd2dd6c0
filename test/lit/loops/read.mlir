// RUN: quantir-opt %s --split-input-file --to-loops=read | FileCheck %s

// A view is a stage that computes nothing but where to read. The result is stored.
// CHECK-LABEL: input x0 = f32[4, 6]
// CHECK:       stage t0 = f32[24]:
// CHECK-NEXT:    for i0 < 24:
// CHECK-NEXT:      t0[i0] = x0[(i0//6), -6*(i0//6) + i0]
// CHECK-NEXT:  stored stage t1 = f32[24]:
// CHECK:       output t1
func.func @main(%x: tensor<4x6xf32>) -> tensor<24xf32> {
  %flat = tensor.collapse_shape %x [[0, 1]] : tensor<4x6xf32> into tensor<24xf32>
  return %flat : tensor<24xf32>
}

// -----

// Sizes that the types do not prove equal are checked, and those that they do are not.
// CHECK-LABEL: input x0 = f32[5, {{.*}}]
// CHECK:       check {{.*}} >= 0) else "{{.*}}its operands differ in size
// CHECK-NOT:   check
// CHECK:       t0[i0, i1] = addf(x0[i0, i1], x1[i0, i1])
func.func @main(%x: tensor<5x?xf32>, %y: tensor<5x?xf32>) -> tensor<5x?xf32> {
  %sum = linalg.add ins(%x, %y : tensor<5x?xf32>, tensor<5x?xf32>) outs(%x : tensor<5x?xf32>) -> tensor<5x?xf32>
  return %sum : tensor<5x?xf32>
}

// -----

// An index that comes from data is guarded. A loop's own index is not.
// CHECK-LABEL: input x0 = f32[7]
// CHECK:       = guard({{.*}}, x0[index(x1[0])], fault("{{.*}}an index is out of range
// CHECK-NEXT:  t0[i0] = addf(%0, x0[i0])
func.func @main(%table: tensor<7xf32>, %ids: tensor<1xi64>) -> tensor<3xf32> {
  %zero = arith.constant 0 : index
  %result = tensor.generate {
  ^bb0(%i: index):
    %id = tensor.extract %ids[%zero] : tensor<1xi64>
    %at = arith.index_cast %id : i64 to index
    %found = tensor.extract %table[%at] : tensor<7xf32>
    %own = tensor.extract %table[%i] : tensor<7xf32>
    %sum = arith.addf %found, %own : f32
    tensor.yield %sum : f32
  } : tensor<3xf32>
  return %result : tensor<3xf32>
}

// -----

// A sum may be reordered. A difference may not, so it is a fold.
// CHECK-LABEL: input x0 = f32[9]
// CHECK:       %0 = reduce addf from x1[] for i0 < 9:
// CHECK-NEXT:    yield x0[i0]
// CHECK:       %1 = fold %0 = x1[] for i0 < 9:
// CHECK-NEXT:    yield subf(x0[i0], %0)
func.func @main(%x: tensor<9xf32>, %start: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<9xf32>) outs(%start : tensor<f32>) dimensions = [0]
  %other = linalg.reduce ins(%x : tensor<9xf32>) outs(%start : tensor<f32>) dimensions = [0]
    (%element: f32, %total: f32) {
      %difference = arith.subf %element, %total : f32
      linalg.yield %difference : f32
    }
  return %sum, %other : tensor<f32>, tensor<f32>
}

// -----

// A loop that inserts into the tensor that it carries is a routine. A size that comes from data gets a name.
// CHECK-LABEL: input x0 = f32[11]
// CHECK:       size size0 = x1[]
// CHECK-NEXT:  check {{.*}}an index is out of range
// CHECK-NEXT:  routine t0 = f32[11]:
// CHECK-NEXT:    parallel i0 < 1:
// CHECK-NEXT:      for i1 < 11:
// CHECK-NEXT:        t0[i1] = x0[i1]
// CHECK-NEXT:      for i2 < size0:
// CHECK-NEXT:        t0[i2] = 1.0
func.func @main(%x: tensor<11xf32>, %count: tensor<i64>) -> tensor<11xf32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %value = arith.constant 1.0 : f32
  %number = tensor.extract %count[] : tensor<i64>
  %stop = arith.index_cast %number : i64 to index
  %result = scf.for %i = %zero to %stop step %one iter_args(%carried = %x) -> tensor<11xf32> {
    %next = tensor.insert %value into %carried[%i] : tensor<11xf32>
    scf.yield %next : tensor<11xf32>
  }
  return %result : tensor<11xf32>
}
