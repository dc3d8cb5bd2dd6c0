#map = affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 2 + d4, d2 * 2 + d5, d3)>
#map1 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>
#map2 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>
#map3 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 + d4, d2 + d5, d3)>
#map4 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map5 = affine_map<(d0, d1, d2, d3) -> (d1, d2)>
#map6 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
#map7 = affine_map<(d0, d1, d2) -> ()>
#map8 = affine_map<(d0, d1, d2) -> (d1, d2)>
#map9 = affine_map<(d0, d1, d2) -> (d0, d1)>
#map10 = affine_map<(d0, d1, d2) -> (d0, d1, 0)>
#map11 = affine_map<(d0, d1) -> (d0, d1)>
#map12 = affine_map<(d0, d1, d2) -> (d0, d2)>
#map13 = affine_map<(d0) -> (d0, 0)>
#map14 = affine_map<(d0) -> (d0)>
module {
  func.func @main(%arg0: tensor<?x2x6x6xf32>) -> (tensor<?x16x4xf32>, tensor<?x3xf32>, tensor<?x16x4xf32>, tensor<?x16xf16>) {
    %cst = arith.constant dense<[[[[-91, 64], [107, 16], [12, 1]], [[-56, 76], [127, -57], [9, 109]], [[75, 124], [5, 6], [-49, -103]]], [[[50, 28], [-108, 29], [126, 14]], [[-27, -78], [18, -60], [84, 87]], [[11, 87], [124, 105], [106, 113]]], [[[119, -67], [94, -106], [-32, -71]], [[-42, -127], [13, 0], [105, -68]], [[9, 81], [-121, -120], [-65, 88]]], [[[13, 70], [-13, 21], [47, -79]], [[106, -71], [-7, -125], [72, 68]], [[-98, -104], [-57, 113], [3, -85]]]]> : tensor<4x3x3x2xi8>
    %cst_0 = arith.constant dense<[[[[1.54099607, -0.293428898, -2.17878938, 0.568431258]]]]> : tensor<1x1x1x4xf32>
    %cst_1 = arith.constant dense<5.000000e-04> : tensor<f32>
    %cst_2 = arith.constant dense<0> : tensor<i32>
    %cst_3 = arith.constant dense<[[1.000000e+00, 2.000000e+00, 2.000000e+00, 1.000000e+00], [2.000000e+00, 4.000000e+00, 4.000000e+00, 2.000000e+00], [2.000000e+00, 4.000000e+00, 4.000000e+00, 2.000000e+00], [1.000000e+00, 2.000000e+00, 2.000000e+00, 1.000000e+00]]> : tensor<4x4xf32>
    %c2 = arith.constant 2 : index
    %c4 = arith.constant 4 : index
    %c16 = arith.constant 16 : index
    %c64 = arith.constant 64 : index
    %c0_i32 = arith.constant 0 : i32
    %cst_4 = arith.constant dense<4> : tensor<i64>
    %cst_5 = arith.constant dense<0> : tensor<i64>
    %cst_6 = arith.constant 0.000000e+00 : f32
    %cst_7 = arith.constant dense<0> : tensor<i8>
    %cst_8 = arith.constant dense<5.000000e-02> : tensor<f32>
    %c0 = arith.constant 0 : index
    %cst_9 = arith.constant 1.000000e+00 : f32
    %cst_10 = arith.constant 5.000000e-01 : f32
    %cst_11 = arith.constant dense<9.99999974E-6> : tensor<f32>
    %cst_12 = arith.constant dense<4.000000e+00> : tensor<f32>
    %cst_13 = arith.constant dense<1.000000e+00> : tensor<f32>
    %cst_14 = arith.constant dense<0xFF800000> : tensor<f32>
    %cst_15 = arith.constant dense<"0x01000000000000000000000000000000010100000000000000000000000000000101010000000000000000000000000001010101000000000000000000000000010101010100000000000000000000000101010101010000000000000000000001010101010101000000000000000000010101010101010100000000000000000101010101010101010000000000000001010101010101010101000000000000010101010101010101010100000000000101010101010101010101010000000001010101010101010101010101000000010101010101010101010101010100000101010101010101010101010101010001010101010101010101010101010101"> : tensor<16x16xi1>
    %cst_16 = arith.constant dense<5.000000e-01> : tensor<f32>
    %cst_17 = arith.constant 1.41421354 : f32
    %c0_i64 = arith.constant 0 : i64
    %c3 = arith.constant 3 : index
    %c1 = arith.constant 1 : index
    %cst_18 = arith.constant 0xFF800000 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x2x6x6xf32>
    %0 = "quantir.quantize"(%arg0, %cst_8, %cst_7) {block = array<i64: 0, 0, 0, 0>, scheme = {scaling = "reciprocal", storage = "i8"}} : (tensor<?x2x6x6xf32>, tensor<f32>, tensor<i8>) -> tensor<?x2x6x6xi8>
    %1 = tensor.empty(%dim) : tensor<?x6x6x2xi8>
    %transposed = linalg.transpose ins(%0 : tensor<?x2x6x6xi8>) outs(%1 : tensor<?x6x6x2xi8>) permutation = [0, 2, 3, 1] 
    %2 = "quantir.int_conv"(%transposed, %cst, %cst_7, %cst_7) {input_signed = true, weight_signed = true, window = {pad_high = array<i64: 1, 1>, pad_low = array<i64: 1, 1>}} : (tensor<?x6x6x2xi8>, tensor<4x3x3x2xi8>, tensor<i8>, tensor<i8>) -> tensor<?x6x6x4xi32>
    %dim_19 = tensor.dim %2, %c0 : tensor<?x6x6x4xi32>
    %3 = "quantir.rescale"(%2, %cst_1, %cst_0) {high = 6.000000e+00 : f32, low = 0.000000e+00 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 1, 0>} : (tensor<?x6x6x4xi32>, tensor<f32>, tensor<1x1x1x4xf32>) -> tensor<?x6x6x4xf32>
    %4 = tensor.empty() : tensor<2x2xf32>
    %5 = tensor.empty(%dim_19) : tensor<?x3x3x4xf32>
    %6 = linalg.fill ins(%cst_18 : f32) outs(%5 : tensor<?x3x3x4xf32>) -> tensor<?x3x3x4xf32>
    %7 = linalg.generic {indexing_maps = [#map, #map1, #map2], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%3, %4 : tensor<?x6x6x4xf32>, tensor<2x2xf32>) outs(%6 : tensor<?x3x3x4xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.maximumf %out, %in : f32
      linalg.yield %92 : f32
    } -> tensor<?x3x3x4xf32>
    %padded = tensor.pad %7 low[0, 1, 1, 0] high[0, 1, 1, 0] {
    ^bb0(%arg1: index, %arg2: index, %arg3: index, %arg4: index):
      tensor.yield %cst_6 : f32
    } : tensor<?x3x3x4xf32> to tensor<?x5x5x4xf32>
    %8 = tensor.empty(%dim_19) : tensor<?x4x4x4xf32>
    %9 = linalg.fill ins(%cst_6 : f32) outs(%8 : tensor<?x4x4x4xf32>) -> tensor<?x4x4x4xf32>
    %10 = linalg.generic {indexing_maps = [#map3, #map1, #map2], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%padded, %4 : tensor<?x5x5x4xf32>, tensor<2x2xf32>) outs(%9 : tensor<?x4x4x4xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.addf %out, %in : f32
      linalg.yield %92 : f32
    } -> tensor<?x4x4x4xf32>
    %11 = linalg.generic {indexing_maps = [#map4, #map5, #map4], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%10, %cst_3 : tensor<?x4x4x4xf32>, tensor<4x4xf32>) outs(%8 : tensor<?x4x4x4xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.divf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x4x4x4xf32>
    %collapsed = tensor.collapse_shape %11 [[0], [1, 2], [3]] : tensor<?x4x4x4xf32> into tensor<?x16x4xf32>
    %12 = tensor.empty(%dim_19) : tensor<?x4x16xf32>
    %transposed_20 = linalg.transpose ins(%collapsed : tensor<?x16x4xf32>) outs(%12 : tensor<?x4x16xf32>) permutation = [0, 2, 1] 
    %13 = "quantir.matmul"(%collapsed, %transposed_20) {transpose_rhs = false, why = "neither operand is quantized"} : (tensor<?x16x4xf32>, tensor<?x4x16xf32>) -> tensor<?x16x16xf32>
    %dim_21 = tensor.dim %13, %c0 : tensor<?x16x16xf32>
    %14 = tensor.empty(%dim_21) : tensor<?x16x16xf32>
    %15 = linalg.generic {indexing_maps = [#map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%13, %cst_16 : tensor<?x16x16xf32>, tensor<f32>) outs(%14 : tensor<?x16x16xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.mulf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x16xf32>
    %16 = linalg.generic {indexing_maps = [#map8, #map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%cst_15, %15, %cst_14 : tensor<16x16xi1>, tensor<?x16x16xf32>, tensor<f32>) outs(%14 : tensor<?x16x16xf32>) {
    ^bb0(%in: i1, %in_33: f32, %in_34: f32, %out: f32):
      %92 = arith.select %in, %in_33, %in_34 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x16xf32>
    %17 = tensor.empty(%dim_21) : tensor<?x16xi64>
    %18 = linalg.fill ins(%c0_i64 : i64) outs(%17 : tensor<?x16xi64>) -> tensor<?x16xi64>
    %19 = tensor.empty(%dim_21) : tensor<?x16xf32>
    %20 = linalg.fill ins(%cst_18 : f32) outs(%19 : tensor<?x16xf32>) -> tensor<?x16xf32>
    %21:2 = linalg.generic {indexing_maps = [#map6, #map9, #map9], iterator_types = ["parallel", "parallel", "reduction"]} ins(%16 : tensor<?x16x16xf32>) outs(%20, %18 : tensor<?x16xf32>, tensor<?x16xi64>) {
    ^bb0(%in: f32, %out: f32, %out_33: i64):
      %92 = linalg.index 2 : index
      %93 = arith.index_cast %92 : index to i64
      %94 = arith.maximumf %in, %out : f32
      %95 = arith.cmpf ogt, %in, %out : f32
      %96 = arith.select %95, %93, %out_33 : i64
      linalg.yield %94, %96 : f32, i64
    } -> (tensor<?x16xf32>, tensor<?x16xi64>)
    %expanded = tensor.expand_shape %21#0 [[0], [1, 2]] output_shape [%dim_21, 16, 1] : tensor<?x16xf32> into tensor<?x16x1xf32>
    %22 = linalg.generic {indexing_maps = [#map6, #map10, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%16, %expanded : tensor<?x16x16xf32>, tensor<?x16x1xf32>) outs(%14 : tensor<?x16x16xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.subf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x16xf32>
    %23 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%22 : tensor<?x16x16xf32>) outs(%14 : tensor<?x16x16xf32>) {
    ^bb0(%in: f32, %out: f32):
      %92 = math.exp %in : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x16xf32>
    %24 = tensor.empty(%dim_21) : tensor<?x16x1xf32>
    %25 = linalg.fill ins(%cst_6 : f32) outs(%24 : tensor<?x16x1xf32>) -> tensor<?x16x1xf32>
    %26 = linalg.generic {indexing_maps = [#map6, #map10], iterator_types = ["parallel", "parallel", "reduction"]} ins(%23 : tensor<?x16x16xf32>) outs(%25 : tensor<?x16x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %92 = arith.addf %in, %out : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x1xf32>
    %27 = linalg.generic {indexing_maps = [#map7, #map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%cst_13, %26 : tensor<f32>, tensor<?x16x1xf32>) outs(%24 : tensor<?x16x1xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.divf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x1xf32>
    %28 = linalg.generic {indexing_maps = [#map6, #map10, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%23, %27 : tensor<?x16x16xf32>, tensor<?x16x1xf32>) outs(%14 : tensor<?x16x16xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.mulf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x16xf32>
    %29 = "quantir.matmul"(%28, %collapsed) {transpose_rhs = false, why = "neither operand is quantized"} : (tensor<?x16x16xf32>, tensor<?x16x4xf32>) -> tensor<?x16x4xf32>
    %dim_22 = tensor.dim %29, %c0 : tensor<?x16x4xf32>
    %30 = tensor.empty(%dim_22) : tensor<?x16x4xf32>
    %31 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%29 : tensor<?x16x4xf32>) outs(%30 : tensor<?x16x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %92 = arith.divf %in, %cst_17 : f32
      %93 = math.erf %92 : f32
      %94 = arith.addf %93, %cst_9 : f32
      %95 = arith.mulf %94, %cst_10 : f32
      %96 = arith.mulf %in, %95 : f32
      linalg.yield %96 : f32
    } -> tensor<?x16x4xf32>
    %32 = tensor.empty(%dim_22) : tensor<?x16x1xf32>
    %33 = linalg.fill ins(%cst_6 : f32) outs(%32 : tensor<?x16x1xf32>) -> tensor<?x16x1xf32>
    %34 = linalg.generic {indexing_maps = [#map6, #map10], iterator_types = ["parallel", "parallel", "reduction"]} ins(%31 : tensor<?x16x4xf32>) outs(%33 : tensor<?x16x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %92 = arith.addf %in, %out : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x1xf32>
    %35 = linalg.generic {indexing_maps = [#map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%34, %cst_12 : tensor<?x16x1xf32>, tensor<f32>) outs(%32 : tensor<?x16x1xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.divf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x1xf32>
    %36 = linalg.generic {indexing_maps = [#map6, #map10, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%31, %35 : tensor<?x16x4xf32>, tensor<?x16x1xf32>) outs(%30 : tensor<?x16x4xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.subf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x4xf32>
    %37 = linalg.generic {indexing_maps = [#map6, #map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%36, %36 : tensor<?x16x4xf32>, tensor<?x16x4xf32>) outs(%30 : tensor<?x16x4xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.mulf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x4xf32>
    %38 = linalg.generic {indexing_maps = [#map6, #map10], iterator_types = ["parallel", "parallel", "reduction"]} ins(%37 : tensor<?x16x4xf32>) outs(%33 : tensor<?x16x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %92 = arith.addf %in, %out : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x1xf32>
    %39 = linalg.generic {indexing_maps = [#map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%38, %cst_12 : tensor<?x16x1xf32>, tensor<f32>) outs(%32 : tensor<?x16x1xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.divf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x1xf32>
    %40 = linalg.generic {indexing_maps = [#map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%39, %cst_11 : tensor<?x16x1xf32>, tensor<f32>) outs(%32 : tensor<?x16x1xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.addf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x1xf32>
    %41 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%40 : tensor<?x16x1xf32>) outs(%32 : tensor<?x16x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %92 = math.rsqrt %in : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x1xf32>
    %42 = linalg.generic {indexing_maps = [#map6, #map10, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%36, %41 : tensor<?x16x4xf32>, tensor<?x16x1xf32>) outs(%30 : tensor<?x16x4xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.mulf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x4xf32>
    %collapsed_23 = tensor.collapse_shape %42 [[0], [1, 2]] : tensor<?x16x4xf32> into tensor<?x64xf32>
    %43 = tensor.empty(%dim_22) : tensor<?x64xi64>
    %44 = linalg.generic {indexing_maps = [#map11], iterator_types = ["parallel", "parallel"]} outs(%43 : tensor<?x64xi64>) {
    ^bb0(%out: i64):
      %92 = linalg.index 1 : index
      %93 = arith.index_cast %92 : index to i64
      linalg.yield %93 : i64
    } -> tensor<?x64xi64>
    %45 = tensor.empty(%dim_22) : tensor<?x64xi32>
    %46 = linalg.fill ins(%c0_i32 : i32) outs(%45 : tensor<?x64xi32>) -> tensor<?x64xi32>
    %47 = linalg.generic {indexing_maps = [#map9, #map12, #map9], iterator_types = ["parallel", "parallel", "reduction"]} ins(%collapsed_23, %collapsed_23 : tensor<?x64xf32>, tensor<?x64xf32>) outs(%46 : tensor<?x64xi32>) {
    ^bb0(%in: f32, %in_33: f32, %out: i32):
      %92 = linalg.index 2 : index
      %93 = linalg.index 1 : index
      %94 = arith.cmpi slt, %92, %93 : index
      %95 = arith.cmpf oge, %in_33, %in : f32
      %96 = arith.cmpf oge, %in, %in_33 : f32
      %97 = arith.cmpi eq, %95, %96 : i1
      %98 = arith.select %97, %94, %95 : i1
      %99 = arith.cmpf uno, %in_33, %in_33 : f32
      %100 = arith.cmpf uno, %in, %in : f32
      %101 = arith.cmpi eq, %99, %100 : i1
      %102 = arith.select %101, %98, %99 : i1
      %103 = arith.extui %102 : i1 to i32
      %104 = arith.addi %out, %103 : i32
      linalg.yield %104 : i32
    } -> tensor<?x64xi32>
    %48 = scf.for %arg1 = %c0 to %dim_22 step %c1 iter_args(%arg2 = %collapsed_23) -> (tensor<?x64xf32>) {
      %92 = scf.for %arg3 = %c0 to %c64 step %c1 iter_args(%arg4 = %arg2) -> (tensor<?x64xf32>) {
        %extracted = tensor.extract %collapsed_23[%arg1, %arg3] : tensor<?x64xf32>
        %extracted_33 = tensor.extract %47[%arg1, %arg3] : tensor<?x64xi32>
        %93 = arith.index_cast %extracted_33 : i32 to index
        %inserted = tensor.insert %extracted into %arg4[%arg1, %93] : tensor<?x64xf32>
        scf.yield %inserted : tensor<?x64xf32>
      }
      scf.yield %92 : tensor<?x64xf32>
    }
    %49 = scf.for %arg1 = %c0 to %dim_22 step %c1 iter_args(%arg2 = %44) -> (tensor<?x64xi64>) {
      %92 = scf.for %arg3 = %c0 to %c64 step %c1 iter_args(%arg4 = %arg2) -> (tensor<?x64xi64>) {
        %extracted = tensor.extract %44[%arg1, %arg3] : tensor<?x64xi64>
        %extracted_33 = tensor.extract %47[%arg1, %arg3] : tensor<?x64xi32>
        %93 = arith.index_cast %extracted_33 : i32 to index
        %inserted = tensor.insert %extracted into %arg4[%arg1, %93] : tensor<?x64xi64>
        scf.yield %inserted : tensor<?x64xi64>
      }
      scf.yield %92 : tensor<?x64xi64>
    }
    %dim_24 = tensor.dim %48, %c0 : tensor<?x64xf32>
    %extracted_slice = tensor.extract_slice %48[0, 0] [%dim_24, 3] [1, 1] : tensor<?x64xf32> to tensor<?x3xf32>
    %dim_25 = tensor.dim %49, %c0 : tensor<?x64xi64>
    %extracted_slice_26 = tensor.extract_slice %49[0, 0] [%dim_25, 3] [1, 1] : tensor<?x64xi64> to tensor<?x3xi64>
    %50 = tensor.empty(%dim_22) : tensor<?x16xi64>
    %51 = linalg.fill ins(%c0_i64 : i64) outs(%50 : tensor<?x16xi64>) -> tensor<?x16xi64>
    %52 = tensor.empty(%dim_22) : tensor<?x16xf32>
    %53 = linalg.fill ins(%cst_18 : f32) outs(%52 : tensor<?x16xf32>) -> tensor<?x16xf32>
    %54:2 = linalg.generic {indexing_maps = [#map6, #map9, #map9], iterator_types = ["parallel", "parallel", "reduction"]} ins(%42 : tensor<?x16x4xf32>) outs(%53, %51 : tensor<?x16xf32>, tensor<?x16xi64>) {
    ^bb0(%in: f32, %out: f32, %out_33: i64):
      %92 = linalg.index 2 : index
      %93 = arith.index_cast %92 : index to i64
      %94 = arith.maximumf %in, %out : f32
      %95 = arith.cmpf ogt, %in, %out : f32
      %96 = arith.select %95, %93, %out_33 : i64
      linalg.yield %94, %96 : f32, i64
    } -> (tensor<?x16xf32>, tensor<?x16xi64>)
    %expanded_27 = tensor.expand_shape %54#0 [[0], [1, 2]] output_shape [%dim_22, 16, 1] : tensor<?x16xf32> into tensor<?x16x1xf32>
    %55 = linalg.generic {indexing_maps = [#map6, #map10, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%42, %expanded_27 : tensor<?x16x4xf32>, tensor<?x16x1xf32>) outs(%30 : tensor<?x16x4xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.subf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x4xf32>
    %56 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%55 : tensor<?x16x4xf32>) outs(%30 : tensor<?x16x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %92 = math.exp %in : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x4xf32>
    %57 = linalg.generic {indexing_maps = [#map6, #map10], iterator_types = ["parallel", "parallel", "reduction"]} ins(%56 : tensor<?x16x4xf32>) outs(%33 : tensor<?x16x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %92 = arith.addf %in, %out : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x1xf32>
    %58 = linalg.generic {indexing_maps = [#map7, #map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%cst_13, %57 : tensor<f32>, tensor<?x16x1xf32>) outs(%32 : tensor<?x16x1xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.divf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x1xf32>
    %59 = linalg.generic {indexing_maps = [#map6, #map10, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%56, %58 : tensor<?x16x4xf32>, tensor<?x16x1xf32>) outs(%30 : tensor<?x16x4xf32>) {
    ^bb0(%in: f32, %in_33: f32, %out: f32):
      %92 = arith.mulf %in, %in_33 : f32
      linalg.yield %92 : f32
    } -> tensor<?x16x4xf32>
    %60 = scf.for %arg1 = %c0 to %dim_22 step %c1 iter_args(%arg2 = %59) -> (tensor<?x16x4xf32>) {
      %92 = scf.for %arg3 = %c0 to %c16 step %c1 iter_args(%arg4 = %arg2) -> (tensor<?x16x4xf32>) {
        %93 = scf.for %arg5 = %c0 to %c4 step %c1 iter_args(%arg6 = %arg4) -> (tensor<?x16x4xf32>) {
          %94 = arith.subi %arg3, %c1 : index
          %95 = arith.maxsi %94, %c0 : index
          %extracted = tensor.extract %59[%arg1, %arg3, %arg5] : tensor<?x16x4xf32>
          %96 = arith.cmpi eq, %arg3, %c0 : index
          %extracted_33 = tensor.extract %arg6[%arg1, %95, %arg5] : tensor<?x16x4xf32>
          %97 = arith.addf %extracted_33, %extracted : f32
          %98 = arith.select %96, %extracted, %97 : f32
          %inserted = tensor.insert %98 into %arg6[%arg1, %arg3, %arg5] : tensor<?x16x4xf32>
          scf.yield %inserted : tensor<?x16x4xf32>
        }
        scf.yield %93 : tensor<?x16x4xf32>
      }
      scf.yield %92 : tensor<?x16x4xf32>
    }
    %expanded_28 = tensor.expand_shape %extracted_slice_26 [[0, 1], [2]] output_shape [%dim, 1, 3] : tensor<?x3xi64> into tensor<?x1x3xi64>
    %61 = tensor.empty(%dim) : tensor<?x1x3xi64>
    %62 = linalg.generic {indexing_maps = [#map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded_28, %cst_4 : tensor<?x1x3xi64>, tensor<i64>) outs(%61 : tensor<?x1x3xi64>) {
    ^bb0(%in: i64, %in_33: i64, %out: i64):
      %92 = arith.divsi %in, %in_33 : i64
      linalg.yield %92 : i64
    } -> tensor<?x1x3xi64>
    %63 = linalg.generic {indexing_maps = [#map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%62, %cst_4 : tensor<?x1x3xi64>, tensor<i64>) outs(%61 : tensor<?x1x3xi64>) {
    ^bb0(%in: i64, %in_33: i64, %out: i64):
      %92 = arith.muli %in, %in_33 : i64
      linalg.yield %92 : i64
    } -> tensor<?x1x3xi64>
    %64 = linalg.generic {indexing_maps = [#map6, #map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded_28, %63 : tensor<?x1x3xi64>, tensor<?x1x3xi64>) outs(%61 : tensor<?x1x3xi64>) {
    ^bb0(%in: i64, %in_33: i64, %out: i64):
      %92 = arith.subi %in, %in_33 : i64
      linalg.yield %92 : i64
    } -> tensor<?x1x3xi64>
    %65 = tensor.empty(%dim) : tensor<?x1x3xi1>
    %66 = linalg.generic {indexing_maps = [#map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%64, %cst_5 : tensor<?x1x3xi64>, tensor<i64>) outs(%65 : tensor<?x1x3xi1>) {
    ^bb0(%in: i64, %in_33: i64, %out: i1):
      %92 = arith.cmpi ne, %in, %in_33 : i64
      linalg.yield %92 : i1
    } -> tensor<?x1x3xi1>
    %67 = linalg.generic {indexing_maps = [#map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%64, %cst_5 : tensor<?x1x3xi64>, tensor<i64>) outs(%65 : tensor<?x1x3xi1>) {
    ^bb0(%in: i64, %in_33: i64, %out: i1):
      %92 = arith.cmpi slt, %in, %in_33 : i64
      linalg.yield %92 : i1
    } -> tensor<?x1x3xi1>
    %68 = tensor.empty(%dim) : tensor<?x1x3xi8>
    %69 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%67 : tensor<?x1x3xi1>) outs(%68 : tensor<?x1x3xi8>) {
    ^bb0(%in: i1, %out: i8):
      %92 = arith.extui %in : i1 to i8
      linalg.yield %92 : i8
    } -> tensor<?x1x3xi8>
    %70 = tensor.empty(%dim) : tensor<?x1x3xi32>
    %71 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%69 : tensor<?x1x3xi8>) outs(%70 : tensor<?x1x3xi32>) {
    ^bb0(%in: i8, %out: i32):
      %92 = arith.extsi %in : i8 to i32
      linalg.yield %92 : i32
    } -> tensor<?x1x3xi32>
    %72 = linalg.generic {indexing_maps = [#map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%71, %cst_2 : tensor<?x1x3xi32>, tensor<i32>) outs(%65 : tensor<?x1x3xi1>) {
    ^bb0(%in: i32, %in_33: i32, %out: i1):
      %92 = arith.cmpi ne, %in, %in_33 : i32
      linalg.yield %92 : i1
    } -> tensor<?x1x3xi1>
    %73 = linalg.generic {indexing_maps = [#map6, #map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%66, %72 : tensor<?x1x3xi1>, tensor<?x1x3xi1>) outs(%65 : tensor<?x1x3xi1>) {
    ^bb0(%in: i1, %in_33: i1, %out: i1):
      %92 = arith.andi %in, %in_33 : i1
      linalg.yield %92 : i1
    } -> tensor<?x1x3xi1>
    %74 = linalg.generic {indexing_maps = [#map6, #map7, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%64, %cst_4 : tensor<?x1x3xi64>, tensor<i64>) outs(%61 : tensor<?x1x3xi64>) {
    ^bb0(%in: i64, %in_33: i64, %out: i64):
      %92 = arith.addi %in, %in_33 : i64
      linalg.yield %92 : i64
    } -> tensor<?x1x3xi64>
    %75 = linalg.generic {indexing_maps = [#map6, #map6, #map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%73, %74, %64 : tensor<?x1x3xi1>, tensor<?x1x3xi64>, tensor<?x1x3xi64>) outs(%61 : tensor<?x1x3xi64>) {
    ^bb0(%in: i1, %in_33: i64, %in_34: i64, %out: i64):
      %92 = arith.select %in, %in_33, %in_34 : i64
      linalg.yield %92 : i64
    } -> tensor<?x1x3xi64>
    %extracted_slice_29 = tensor.extract_slice %42[0, 0, 0] [%dim_22, 1, 4] [1, 1, 1] : tensor<?x16x4xf32> to tensor<?x1x4xf32>
    %extracted_slice_30 = tensor.extract_slice %extracted_slice_29[0, 0, 0] [%dim_22, 1, 3] [1, 1, 1] : tensor<?x1x4xf32> to tensor<?x1x3xf32>
    %76 = arith.muli %dim, %c3 : index
    %77 = tensor.empty(%76) : tensor<?x1xi64>
    %78 = linalg.fill ins(%c0_i64 : i64) outs(%77 : tensor<?x1xi64>) -> tensor<?x1xi64>
    %79 = tensor.empty(%76) : tensor<?xf32>
    %80 = linalg.fill ins(%cst_6 : f32) outs(%79 : tensor<?xf32>) -> tensor<?xf32>
    %81:4 = linalg.generic {indexing_maps = [#map13, #map13, #map13, #map14], iterator_types = ["parallel"]} outs(%78, %78, %78, %80 : tensor<?x1xi64>, tensor<?x1xi64>, tensor<?x1xi64>, tensor<?xf32>) {
    ^bb0(%out: i64, %out_33: i64, %out_34: i64, %out_35: f32):
      %92 = linalg.index 0 : index
      %93 = arith.remsi %92, %c3 : index
      %94 = arith.divsi %92, %c3 : index
      %95 = arith.remsi %94, %dim : index
      %extracted = tensor.extract %75[%95, %c0, %93] : tensor<?x1x3xi64>
      %extracted_36 = tensor.extract %extracted_slice_30[%95, %c0, %93] : tensor<?x1x3xf32>
      %96 = arith.index_cast %95 : index to i64
      linalg.yield %96, %c0_i64, %extracted, %extracted_36 : i64, i64, i64, f32
    } -> (tensor<?x1xi64>, tensor<?x1xi64>, tensor<?x1xi64>, tensor<?xf32>)
    %82 = tensor.empty(%76) : tensor<?x3xi64>
    %83 = linalg.fill ins(%c0_i64 : i64) outs(%82 : tensor<?x3xi64>) -> tensor<?x3xi64>
    %inserted_slice = tensor.insert_slice %81#0 into %83[0, 0] [%76, 1] [1, 1] : tensor<?x1xi64> into tensor<?x3xi64>
    %inserted_slice_31 = tensor.insert_slice %81#1 into %inserted_slice[0, 1] [%76, 1] [1, 1] : tensor<?x1xi64> into tensor<?x3xi64>
    %inserted_slice_32 = tensor.insert_slice %81#2 into %inserted_slice_31[0, 2] [%76, 1] [1, 1] : tensor<?x1xi64> into tensor<?x3xi64>
    %84 = scf.for %arg1 = %c0 to %76 step %c1 iter_args(%arg2 = %42) -> (tensor<?x16x4xf32>) {
      %extracted = tensor.extract %inserted_slice_32[%arg1, %c0] : tensor<?x3xi64>
      %92 = arith.index_cast %extracted : i64 to index
      %extracted_33 = tensor.extract %inserted_slice_32[%arg1, %c1] : tensor<?x3xi64>
      %93 = arith.index_cast %extracted_33 : i64 to index
      %extracted_34 = tensor.extract %inserted_slice_32[%arg1, %c2] : tensor<?x3xi64>
      %94 = arith.index_cast %extracted_34 : i64 to index
      %extracted_35 = tensor.extract %81#3[%arg1] : tensor<?xf32>
      %extracted_36 = tensor.extract %arg2[%92, %93, %94] : tensor<?x16x4xf32>
      %95 = arith.addf %extracted_36, %extracted_35 : f32
      %inserted = tensor.insert %95 into %arg2[%92, %93, %94] : tensor<?x16x4xf32>
      scf.yield %inserted : tensor<?x16x4xf32>
    }
    %85 = tensor.empty(%dim_22) : tensor<?x16x4xf16>
    %86 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%42 : tensor<?x16x4xf32>) outs(%85 : tensor<?x16x4xf16>) {
    ^bb0(%in: f32, %out: f16):
      %92 = arith.truncf %in : f32 to f16
      linalg.yield %92 : f16
    } -> tensor<?x16x4xf16>
    %87 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%86 : tensor<?x16x4xf16>) outs(%30 : tensor<?x16x4xf32>) {
    ^bb0(%in: f16, %out: f32):
      %92 = arith.extf %in : f16 to f32
      linalg.yield %92 : f32
    } -> tensor<?x16x4xf32>
    %88 = linalg.fill ins(%cst_6 : f32) outs(%52 : tensor<?x16xf32>) -> tensor<?x16xf32>
    %89 = linalg.generic {indexing_maps = [#map6, #map9], iterator_types = ["parallel", "parallel", "reduction"]} ins(%87 : tensor<?x16x4xf32>) outs(%88 : tensor<?x16xf32>) {
    ^bb0(%in: f32, %out: f32):
      %92 = arith.addf %in, %out : f32
      linalg.yield %92 : f32
    } -> tensor<?x16xf32>
    %90 = tensor.empty(%dim_22) : tensor<?x16xf16>
    %91 = linalg.generic {indexing_maps = [#map11, #map11], iterator_types = ["parallel", "parallel"]} ins(%89 : tensor<?x16xf32>) outs(%90 : tensor<?x16xf16>) {
    ^bb0(%in: f32, %out: f16):
      %92 = arith.truncf %in : f32 to f16
      linalg.yield %92 : f16
    } -> tensor<?x16xf16>
    return %60, %extracted_slice, %84, %91 : tensor<?x16x4xf32>, tensor<?x3xf32>, tensor<?x16x4xf32>, tensor<?x16xf16>
  }
}
