// RUN: quantir-opt %s --outline-serial-ops | FileCheck %s
// RUN: quantir-opt %s --outline-serial-ops --lower-quantir --to-loops=read | FileCheck %s --check-prefix=LOOPS

// A scan moves into a function that carries its record. A reduction stays.
// CHECK-LABEL: func.func @main
// CHECK:         call @scan(%arg0)
// CHECK:         "quantir.reduce"
// CHECK-LABEL: func.func private @scan
// CHECK-SAME:      quantir.op = {axis = 1 : i64, function = "add", name = "scan"}
// CHECK-NEXT:    "quantir.scan"(%arg0)

// The CPU back end reads the record, and not the function's body.
// LOOPS:      routine t0 = i32[3, 8]:
// LOOPS-NEXT:   parallel i0 < 3:
// LOOPS-NEXT:     v0 = 0
// LOOPS-NEXT:     serial i1 < 8:
// LOOPS-NEXT:       v0 = addi(x0[i0, i1], v0)
// LOOPS-NEXT:       t0[i0, i1] = v0
func.func @main(%x: tensor<3x8xi32>) -> tensor<1x8xi32> {
  %sums = "quantir.scan"(%x) {function = "add", axis = 1} : (tensor<3x8xi32>) -> tensor<3x8xi32>
  %total = "quantir.reduce"(%sums) {function = "add", axes = array<i64: 0>, unsigned = false}
      : (tensor<3x8xi32>) -> tensor<1x8xi32>
  return %total : tensor<1x8xi32>
}
