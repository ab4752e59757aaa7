// RUN: mesh-opt %s --split-input-file --verify-diagnostics

func.func @undefined_value() -> f32 {
  // expected-error @+1 {{%x is used but not defined}}
  return %x : f32
}
func.func @defines_it_elsewhere(%x: f32) { return }

// -----
func.func @use_before_definition() {
  // expected-error @below {{operand 0 of arith.negf is used before it is defined}}
  %0 = arith.negf %1 : f32
  %1 = arith.negf %0 : f32
  return
}

// -----
func.func @value_of_an_inner_region(%c: i1) -> i1 {
  scf.if %c {
    %0 = arith.andi %c, %c : i1
  }
  return %0 : i1 // expected-error {{%0 is used but not defined}}
}

// -----
func.func @no_terminator(%x: f32) {
  %0 = arith.negf %x : f32
  // expected-error @above {{ends with arith.negf, not a terminator}}
}

// -----
// expected-error-re @+1 {{operation {{[a-z]+}}.op is not registered}}
"unknown.op"() : () -> ()

// -----
// expected-error @+1 {{256 is out of range for ui8}}
%0 = arith.constant dense<[1, 256]> : tensor<2xui8>

// -----
// expected-error @+1 {{9223372036854775808 is out of range for index}}
%0 = arith.constant 9223372036854775808 : index

// -----
// expected-error @+1 {{0x1FF800000 is not the bit pattern of an f32}}
%0 = arith.constant dense<0x1FF800000> : tensor<f32>

// -----
// expected-error @+1 {{-0x3C00 is not the bit pattern of an f16}}
%0 = arith.constant -0x3C00 : f16

// -----
// expected-error @+1 {{expected an integer of type i32, but got 1.5}}
%0 = arith.constant dense<1.5> : tensor<2xi32>

// -----
// expected-error @+1 {{the literal has shape [2], unlike tensor<3xi32>}}
%0 = arith.constant dense<[1, 2]> : tensor<3xi32>

// -----
// expected-error @+1 {{20 booleans take 3 bytes, but the string has 2}}
%0 = arith.constant dense<"0x0101"> : tensor<20xi1>

// -----
// expected-error @+1 {{tensor<2xf32> takes 8 bytes, but short has 4}}
%0 = arith.constant dense_resource<short> : tensor<2xf32>
{-# dialect_resources: { builtin: { short: "0x040000000000803F" } } #-}

// -----
// expected-error @+1 {{#missing is not defined as a location}}
%0 = arith.constant true loc(#missing)

// -----
func.func @a_written_location_does_not_hide_the_line(%x: f32) {
  // expected-error @+1 {{there is no function @absent}}
  call @absent(%x) : (f32) -> () loc("model.py":90:4)
  return
}

// -----
// expected-error @+1 {{this string has a bad escape, or does not end on its line}}
module attributes {my.text = "open} {}

// -----
func.func @unsigned_loop(%n: i8) {
  // expected-error @+1 {{unsigned loops}}
  scf.for unsigned %i = %n to %n step %n : i8 {}
  return
}

// -----
func.func @unsigned_loop_by_attribute(%n: i8) {
  // expected-error @+1 {{unsigned loops}}
  scf.for %i = %n to %n step %n : i8 {} {unsignedCmp}
  return
}

// -----
func.func @unsigned_loop_in_generic_form(%n: i8) {
  // expected-error @+1 {{unsigned loops}}
  "scf.for"(%n, %n, %n) <{unsignedCmp}> ({
  ^bb0(%i: i8):
    scf.yield
  }) : (i8, i8, i8) -> ()
  return
}
