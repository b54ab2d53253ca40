// doubling.mlirbc is this, as written by jaxlib's `stablehlo.serialize_portable_artifact`.
module @doubling {
  func.func @main(%x: tensor<3xf32> {tf.aliasing_output = 0 : i32}, %limit: tensor<f32>)
      -> (tensor<3xf32>, tensor<3xi1>) {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %mask = stablehlo.constant dense<[true, false, true]> : tensor<3xi1>
    %grown = stablehlo.while(%y = %x) : tensor<3xf32> cond {
      %sum = stablehlo.reduce(%y init: %zero) applies stablehlo.add across dimensions = [0]
        : (tensor<3xf32>, tensor<f32>) -> tensor<f32>
      %small = stablehlo.compare LT, %sum, %limit : (tensor<f32>, tensor<f32>) -> tensor<i1>
      stablehlo.return %small : tensor<i1>
    } do {
      %next = func.call @double(%y) : (tensor<3xf32>) -> tensor<3xf32>
      stablehlo.return %next : tensor<3xf32>
    } loc("grow"("model.py":7:4))
    return %grown, %mask : tensor<3xf32>, tensor<3xi1>
  }
  func.func private @double(%y: tensor<3xf32>) -> tensor<3xf32> {
    %twice = stablehlo.add %y, %y : tensor<3xf32>
    return %twice : tensor<3xf32>
  }
}
